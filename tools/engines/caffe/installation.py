"""Installs the pinned conda-forge build of Caffe into the user's cache."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from mscan.data_prep.errors import MscanError
from mscan.tools.progress import logger

PINS_PATH = Path(__file__).with_name("pins.txt")
_ALTERNATIVES = "use --engine torch, or set MSCAN_CAFFE to your own build"


class Pin(NamedTuple):
    name: str
    version: str
    build: str
    sha256: str


def get_cache_directory() -> Path:
    user_cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("MSCAN_CACHE") or user_cache_directory / "mscan").absolute()


def has_packaged_build() -> bool:
    return sys.platform == "linux" and platform.machine() == "x86_64"


def read_pins() -> list[Pin]:
    lines = PINS_PATH.read_text(encoding="utf-8").splitlines()
    return [Pin(*line.split()) for line in lines if not line.startswith("#")]


def install_caffe() -> Path:
    """Install Caffe unless it is in the cache already, and return its prefix."""
    if not has_packaged_build():
        host = f"{platform.system()} on {platform.machine()}"
        raise MscanError(f"Caffe has no packaged build for {host}; {_ALTERNATIVES}")
    pins = read_pins()
    digest = hashlib.sha256(repr([list(pin) for pin in pins]).encode()).hexdigest()
    prefix = get_cache_directory() / f"caffe-{digest[:12]}"
    completion_marker = prefix / ".complete"
    if _is_intact(prefix):
        return prefix

    import asyncio

    from filelock import FileLock

    prefix.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{prefix}.lock"):
        if not _is_intact(prefix):
            logger.info(f"Installing Caffe 1.0 from conda-forge into {prefix}. This happens once.")
            shutil.rmtree(prefix, ignore_errors=True)
            try:
                asyncio.run(_install_packages(pins, prefix))
                _patch_load_image(prefix)
            except Exception as error:  # rattler's errors have no common base class.
                raise MscanError(f"cannot install Caffe into {prefix}: {error}; retry, or {_ALTERNATIVES}") from error
            completion_marker.touch()
    return prefix


def _is_intact(prefix: Path) -> bool:
    """Return whether the installation has finished, and the dynamic loader finds every library of the binary."""
    if not ((prefix / ".complete").exists() and (prefix / "bin/python").exists()):
        return False
    try:  # With this variable the loader lists the libraries, as for ldd, and does not run the program.
        result = subprocess.run([prefix / "bin/caffe"], env={"LD_TRACE_LOADED_OBJECTS": "1"}, capture_output=True)
    except FileNotFoundError:
        return False
    return b"not found" not in result.stdout


async def _install_packages(pins: list[Pin], prefix: Path) -> None:
    """Install exactly ``pins``, without solving their dependencies."""
    import rattler

    download_directory = prefix.with_name(f"{prefix.name}-downloads")
    channel = os.environ.get("MSCAN_CONDA_CHANNEL") or "conda-forge"
    match_specs = [f"{pin.name} =={pin.version} {pin.build}" for pin in pins]
    gateway = rattler.Gateway(download_directory / "index")
    results = await gateway.query([channel], ["linux-64", "noarch"], match_specs, recursive=False)
    record_by_sha256 = {record.sha256.hex(): record for records in results for record in records if record.sha256}
    for pin in pins:
        if pin.sha256 not in record_by_sha256:
            raise LookupError(f"{channel} has no {pin.name} {pin.version} {pin.build} with the pinned SHA-256")
    records = [record_by_sha256[pin.sha256] for pin in pins]
    await rattler.install(records, prefix, cache_dir=download_directory / "packages", show_progress=sys.stderr.isatty())
    shutil.rmtree(download_directory)


def _patch_load_image(prefix: Path) -> None:
    """Repair ``caffe.io.load_image``, which passes ``as_grey`` where the pinned scikit-image expects ``as_gray``."""
    (module_path,) = {path.resolve() for path in prefix.glob("lib/python3.*/site-packages/caffe/io.py")}
    source = module_path.read_text(encoding="utf-8")
    module_path.write_text(source.replace("as_grey=", "as_gray="), encoding="utf-8")
