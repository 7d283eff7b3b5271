"""Starts child processes that end with their parent, and summarises why one failed."""

import ctypes
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

# mscan parses Caffe's log, so these override any setting of the user's shell.
GLOG_VARIABLES = {"GLOG_minloglevel": "0", "GLOG_logtostderr": "1", "GLOG_log_prefix": "1"}
_PARSE_ERROR = re.compile(r"(Error parsing text-format .+)")
_LAYER_START = re.compile(r"\] Creating layer (.+)")
_PR_SET_PDEATHSIG = 1  # from linux/prctl.h
_PYTHON_EXCEPTION = re.compile(r"^[\w.]*(?:Error|Exception): (.+)")
_GLOG_FATAL = re.compile(r"^F\d{4} [^\]]+\] (.+)")


def start_process(command: Sequence[object], **popen_options: Any) -> subprocess.Popen[Any]:
    """Call ``Popen``. On Linux the child is killed when the calling thread ends, even by ``kill -9``."""
    if sys.platform == "linux":
        prctl = ctypes.CDLL(None).prctl

        def configure_child() -> None:
            prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
            # A shell's background jobs inherit SIG_IGN, which would discard a SIGINT sent during start-up.
            signal.signal(signal.SIGINT, signal.SIG_DFL)

        popen_options["preexec_fn"] = configure_child
    return subprocess.Popen([str(argument) for argument in command], **popen_options)


def _describe_current_layer(log_lines: Sequence[str]) -> str:
    """Return a prefix that names the layer that Caffe was setting up, if it was setting one up."""
    for line in reversed(log_lines):
        if "Network initialization done" in line or "Memory required for data" in line:
            break
        if match := _LAYER_START.search(line):
            return f"layer {match[1].strip()!r}: "
    return ""


def describe_failure(log_lines: Sequence[str], exit_status: int) -> str:
    """Return the last Python exception in ``log_lines``, else Caffe's last failed check, else the exit status."""
    for pattern in (_PARSE_ERROR, _PYTHON_EXCEPTION, _GLOG_FATAL):
        for line in reversed(log_lines):
            if match := pattern.search(line):
                hint = "; see MSCAN_CAFFE_PYTHON and MSCAN_PYTHONPATH" if "No module named" in line else ""
                return _describe_current_layer(log_lines) + match[1].strip() + hint
    if exit_status < 0:
        hint = ", possibly for lack of memory" if -exit_status == signal.SIGKILL else ""
        return f"the process was terminated by {signal.Signals(-exit_status).name}{hint}"
    return f"the process exited with status {exit_status}"
