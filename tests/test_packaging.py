import shutil
import subprocess
import sys
import zipfile

from tests.support import REPOSITORY_ROOT

PACKAGE_DIRECTORIES = ("prototxt", "layers", "data_prep", "tools", "models")


def test_wheel_contains_every_source_and_data_file(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__", ".*")
    for directory in PACKAGE_DIRECTORIES:
        shutil.copytree(REPOSITORY_ROOT / directory, tmp_path / directory, ignore=ignore)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY_ROOT / name, tmp_path)
    expected = {f"mscan/{path.relative_to(tmp_path)}" for path in tmp_path.glob("*/**/*") if path.is_file()}
    build_code = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build_code], cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def run_make_without_python(directory):
    """Dry-run ``make demo`` with a PATH that has only ``directory``/bin, to which the basic tools are added."""
    for name in ("Makefile", ".python-version", "pyproject.toml"):
        shutil.copy(REPOSITORY_ROOT / name, directory)
    (directory / "bin").mkdir(exist_ok=True)
    for name in ("cat", "head"):
        (directory / "bin" / name).symlink_to(shutil.which(name))
    command = [shutil.which("make"), "--dry-run", "demo"]
    return subprocess.run(command, cwd=directory, env={"PATH": str(directory / "bin")}, capture_output=True, text=True)


def test_make_without_the_required_python_prints_one_line(tmp_path):
    result = run_make_without_python(tmp_path)
    assert result.returncode != 0
    assert result.stderr.count("\n") == 1
    assert "uv python install 3.14" in result.stderr


def test_make_selects_the_version_of_a_pyenv_shim(tmp_path):
    shim = tmp_path / "bin/python3.14"
    shim.parent.mkdir()
    shim.write_text('#!/bin/sh\n[ "$PYENV_VERSION" = 3.14 ] && echo /pyenv/python\n')
    shim.chmod(0o755)
    assert run_make_without_python(tmp_path).stdout.startswith('"/pyenv/python" -m venv')
