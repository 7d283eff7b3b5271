"""The code that also runs on an older Python stays small, and has that version as its ruff target."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import PurePosixPath

import grimp
import pytest

from tests.support import REPOSITORY_ROOT

LAYER_MODULES = {f"mscan.layers.{path.stem}" for path in REPOSITORY_ROOT.glob("layers/[!_]*.py")}
CAFFE_ENTRY_MODULES = {*LAYER_MODULES, "mscan.tools.engines.caffe.worker", "mscan.tools.extract"}
TORCH_ENTRY_MODULES = {"mscan.tools.engines.pytorch.__main__", "mscan.tools.engines.pytorch.embedder"}
TORCH_ENGINE_LIBRARIES = {"PIL", "filelock", "google", "h5py", "lmdb", "numba", "numpy", "torch", "triton"}


def get_target_minor_version(module):
    """Return the minor version of Python 3 that ruff's per-file-target-version gives to one of our modules."""
    path = PurePosixPath(*module.split(".")[1:])
    path = path / "__init__.py" if (REPOSITORY_ROOT / path).is_dir() else path.with_suffix(".py")
    config = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())
    for pattern, version in config["tool"]["ruff"]["per-file-target-version"].items():
        prefix, *alternatives, suffix = re.split("[{,}]", pattern) if "{" in pattern else (pattern, "", "")
        if any(path.full_match(prefix + alternative + suffix) for alternative in alternatives):
            return int(version.removeprefix("py3"))
    return 14


@pytest.fixture(scope="module")
def modules_loaded_by_caffe(caffe):
    code = f"import caffe, json, sys, {', '.join(CAFFE_ENTRY_MODULES)}; print(json.dumps(list(sys.modules)))"
    result = subprocess.run([caffe.python, "-c", code], env=caffe.get_environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return {module for module in json.loads(result.stdout) if module.startswith("mscan.")}


@pytest.fixture(scope="module")
def torch_engine_imports():
    """All modules that the PyTorch engine can import, also inside functions, with their parent packages."""
    packages = ("mscan.tools", "mscan.data_prep", "mscan.layers", "mscan.prototxt")
    graph = grimp.build_graph(
        *packages, include_external_packages=True, exclude_type_checking_imports=True, cache_dir=None
    )
    modules = TORCH_ENTRY_MODULES.union(*map(graph.find_upstream_modules, TORCH_ENTRY_MODULES))
    parents = {module.rsplit(".", depth)[0] for module in modules for depth in range(module.count("."))}
    return modules | parents


def test_caffes_python_loads_only_the_layers_and_the_schema(modules_loaded_by_caffe):
    packages = {"mscan.layers", "mscan.prototxt", "mscan.tools", "mscan.tools.engines", "mscan.tools.engines.caffe"}
    expected = {*CAFFE_ENTRY_MODULES, *packages, "mscan.prototxt.recipe", "mscan.prototxt.schema"}
    assert modules_loaded_by_caffe == expected


def test_modules_loaded_by_caffe_target_python_3_8(modules_loaded_by_caffe):
    assert [module for module in modules_loaded_by_caffe if get_target_minor_version(module) != 8] == []


def test_torch_engine_modules_target_python_3_12_or_older(torch_engine_imports):
    own_modules = [module for module in torch_engine_imports if module.startswith("mscan.")]
    assert [module for module in own_modules if get_target_minor_version(module) > 12] == []


def test_torch_engine_imports_only_its_listed_libraries(torch_engine_imports):
    top_level_modules = {module.partition(".")[0] for module in torch_engine_imports}
    assert top_level_modules - sys.stdlib_module_names - TORCH_ENGINE_LIBRARIES == {"mscan"}
