"""Helpers that run mscan and Caffe from a test."""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

from mscan.tools import cli

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
MSCAN_COMMAND = [sys.executable, "-m", "mscan.tools.cli"]
SHORT_RUN_ARGUMENTS = ["--iterations", "4", "--batch-size", "4", "--rate", "0.001"]
TIMEOUT_SECONDS = 240


def load_golden(name):
    return dict(np.load(REPOSITORY_ROOT / "tests/golden" / f"{name}.npz", allow_pickle=False))


def run_cli(*argv):
    """Run a command in this process, and return its stdout."""
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        cli.main([str(argument) for argument in argv])
    return stdout.getvalue()


def run_cli_expecting_error(*argv):
    """Assert that a command fails with a one-line message, and return the message."""
    with pytest.raises(SystemExit) as exit_info:
        run_cli(*argv)
    message = exit_info.value.code
    assert isinstance(message, str) and "\n" not in message
    return message


def evaluate_features(path, *options):
    return json.loads(run_cli("evaluate", path, "--json", *options))


def start_cli(*argv, **popen_options):
    """Start a command in a child process, with stderr piped."""
    return subprocess.Popen([*MSCAN_COMMAND, *map(str, argv)], stderr=subprocess.PIPE, text=True, **popen_options)


def wait_until(condition, process):
    """Poll until ``condition()`` is true. Fail if ``process`` exits first."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def run_cli_with_file_size_limit(size, *argv):
    """Simulate a full disk by limiting files to ``size`` bytes. Return the command's stderr and exit status."""
    import resource

    process = start_cli(*argv, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)))
    stderr = process.communicate()[1]
    return stderr.strip(), process.returncode


def run_in_pycaffe(code, *argv, **arrays):
    """Run ``code`` in Caffe's interpreter, and return the arrays that it stores in the dict ``outputs``.

    The code finds ``argv`` in ``args`` and ``arrays`` in ``inputs``.
    """
    from mscan.tools.engines.caffe.discovery import find_caffe

    caffe = find_caffe()
    script = "\n".join(
        [
            "import sys, caffe, numpy as np",
            "args, inputs, outputs = sys.argv[1:], np.load('inputs.npz'), {}",
            textwrap.dedent(code),
            "np.savez('outputs.npz', **outputs)",
        ]
    )
    command = [caffe.python, "-c", script, *map(str, argv)]
    environment = {**caffe.get_environment(), "GLOG_minloglevel": "2"}
    with tempfile.TemporaryDirectory() as directory:
        np.savez(f"{directory}/inputs.npz", **arrays)
        result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return dict(np.load(f"{directory}/outputs.npz"))


def compute_relative_error(actual, expected):
    """Return the L2 norm of the difference, divided by that of ``expected``."""
    return float(np.linalg.norm(np.ravel(actual) - np.ravel(expected)) / np.linalg.norm(np.ravel(expected)))


def write_features_file(path, protocol, splits=None, **groups):
    """Write a features file as another program would. Each group is (features, pids, cameras)."""
    with h5py.File(path, "w") as file:
        file.attrs["protocol"] = protocol
        for name, (features, pids, cameras) in groups.items():
            file[f"{name}/features"] = features
            file[f"{name}/pids"] = pids
            file[f"{name}/cameras"] = cameras
            file[f"{name}/names"] = np.char.add(name, np.arange(len(features)).astype(str)).astype(bytes)
        if splits is not None:
            file["splits"] = splits
    return path


def read_hdf5_dataset(path, name):
    with h5py.File(path, "r") as file:
        return file[name][()]
