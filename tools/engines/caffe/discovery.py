"""Finds a build of Caffe, and provides the environment to start it in."""

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from mscan.data_prep.errors import MscanError
from mscan.tools.engines.caffe.installation import get_cache_directory, install_caffe

_NAMESPACE_DIRECTORY = Path(__file__).resolve().parents[3]  # the parent of layers/, in a checkout or site-packages
_C_LOCALES = ("C", "POSIX")
_BINARY_LOCATIONS = ("bin/caffe", "build/tools/caffe", "tools/caffe")


@dataclass(frozen=True)
class CaffeBuild:
    binary: Path
    python: Path  # the interpreter that pycaffe was built for
    pycaffe_directory: Path | None = None  # python/ of a source tree
    is_managed: bool = False  # whether mscan installed it

    def get_variables(self) -> dict[str, str]:
        """Return the variables under which ``caffe`` and ``python`` are this build's. An empty value means unset."""
        # The binary locates its embedded Python through PATH, and aborts if a virtual environment comes first.
        inherited_path = os.environ.get("PATH", os.defpath).split(os.pathsep)
        path = _join_directories([self.python.parent, self.binary.parent, *inherited_path])
        python_path = [_create_import_directory(), self.pycaffe_directory, *_list_layer_directories()]
        if self.is_managed:  # The host's Python packages are built for another version.
            isolation = {"PYTHONNOUSERSITE": "1", "PYTHONHOME": ""}
            return {"PATH": path, "PYTHONPATH": _join_directories(python_path), **isolation}
        inherited_python_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        return {"PATH": path, "PYTHONPATH": _join_directories([*python_path, *inherited_python_path])}

    def get_environment(self) -> dict[str, str]:
        environment = {**os.environ, **self.get_variables()}
        # Under the C locale the binary's embedded Python has no UTF-8 mode, and cannot open a non-ASCII path.
        if (environment.get("LC_ALL") or environment.get("LC_CTYPE") or environment.get("LANG") or "C") in _C_LOCALES:
            environment["LC_ALL"] = "C.UTF-8"
        return environment

    def select_gpu(self, device: str) -> int | None:
        """Return the index of the GPU that ``--device`` selects, or None for the CPU."""
        gpu_index = int(device.partition(":")[2] or 0)
        if device != "cpu" and not self.is_managed and self.binary.is_file():
            command = [str(self.binary), "device_query", "-gpu", str(gpu_index)]
            if subprocess.run(command, env=self.get_environment(), capture_output=True).returncode == 0:
                return gpu_index
        if device.startswith("cuda"):
            raise MscanError(
                f"{self.binary} cannot use GPU {gpu_index}; use --engine torch, or set MSCAN_CAFFE to a CUDA build"
            )
        return None


def find_caffe() -> CaffeBuild:
    """Return the build in ``MSCAN_CAFFE``, or the one that this interpreter imports, or else the managed one."""
    if user_path := os.environ.get("MSCAN_CAFFE"):
        return _inspect_user_build(Path(user_path).expanduser().absolute())
    module_spec = find_spec("caffe")
    if module_spec and module_spec.origin:
        source_tree = Path(module_spec.origin).parents[2]
        binary = _find_binary(Path(sys.prefix)) or _find_binary(source_tree) or Path(shutil.which("caffe") or "caffe")
        return CaffeBuild(binary, Path(sys.executable))
    prefix = install_caffe()
    return CaffeBuild(prefix / "bin/caffe", prefix / "bin/python", is_managed=True)


def _inspect_user_build(path: Path) -> CaffeBuild:
    """Describe the build at ``path``: the binary, an installation prefix or a source tree."""
    binary = path if path.is_file() else _find_binary(path)
    if binary is None:
        locations = " or ".join(_BINARY_LOCATIONS)
        raise MscanError(f"MSCAN_CAFFE={path} is neither the caffe binary nor a directory with {locations}")
    roots = path.parents[1:3] if path.is_file() else [path]
    pycaffe_directory = next((root / "python" for root in roots if (root / "python/caffe").is_dir()), None)
    sibling_python = binary.with_name("python")
    default_python = sibling_python if sibling_python.is_file() else _find_system_python()
    python = Path(os.environ.get("MSCAN_CAFFE_PYTHON") or default_python)
    if not python.is_file():
        raise MscanError(f"MSCAN_CAFFE_PYTHON={python} does not exist")
    return CaffeBuild(binary, python.absolute(), pycaffe_directory)


def _find_binary(root: Path) -> Path | None:
    return next(filter(Path.is_file, (root / location for location in _BINARY_LOCATIONS)), None)


def _create_import_directory() -> Path:
    """Return a directory for another interpreter's path, which contains only the link ``mscan``."""
    digest = hashlib.sha256(os.fsencode(_NAMESPACE_DIRECTORY)).hexdigest()
    directory = get_cache_directory() / "import" / digest[:12]
    directory.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        (directory / "mscan").symlink_to(_NAMESPACE_DIRECTORY, target_is_directory=True)
    return directory


def _list_layer_directories() -> list[Path]:
    """Return the directories of a user's own Python layers. They are absolute, since Caffe runs in another one."""
    return [Path(entry).absolute() for entry in os.environ.get("MSCAN_PYTHONPATH", "").split(os.pathsep) if entry]


def _find_system_python() -> str:
    """Return the first Python on ``PATH`` outside mscan's virtual environment, which Caffe was not built for."""
    own_directory = Path(sys.executable).parent if sys.prefix != sys.base_prefix else None
    path = _join_directories(entry for entry in os.get_exec_path() if Path(entry) != own_directory)
    return shutil.which("python3", path=path) or sys.executable


def _join_directories(directories: Iterable[str | Path | None]) -> str:
    """Return a search path without empty entries and duplicates."""
    return os.pathsep.join(dict.fromkeys(str(directory) for directory in directories if directory))
