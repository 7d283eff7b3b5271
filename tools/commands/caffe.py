"""``mscan caffe ARGS...``: the real binary, with mscan's layers on its path."""

import os
import re
from collections.abc import Sequence
from typing import NoReturn

from mscan.data_prep.errors import MscanError
from mscan.tools.engines.caffe.discovery import find_caffe


def _check_snapshot_argument(argv: Sequence[str]) -> None:
    if match := re.search(r"\0--?snapshot[=\0]([^\0]+\.caffemodel)(\0|$)", "\0".join(["", *argv])):
        raise MscanError(f"-snapshot {match[1]} is a model; pass its .solverstate, or pass the model as -weights")


def exec_caffe(argv: Sequence[str]) -> NoReturn:
    """Replace this process with ``caffe``."""
    _check_snapshot_argument(argv)
    caffe = find_caffe()
    if list(argv) in (["-h"], ["--help"]):  # Caffe prints its usage when it has no arguments.
        argv = []
    os.execve(caffe.binary, [str(caffe.binary), *argv], caffe.get_environment())
