"""Reads variables from a MAT file of version 7 or earlier."""

import zlib
from typing import IO

import numpy as np

from mscan.data_prep.errors import MscanError


def read_variables(file: IO[bytes], path: str, *variable_names: str) -> list[np.ndarray]:
    """Return the named variables. Error messages refer to ``file`` as ``path``."""
    from scipy.io import matlab  # It is slow to import, and most datasets have no MAT file.

    try:
        variables = matlab.loadmat(file)
    except (matlab.MatReadError, OSError, ValueError, TypeError, IndexError, NotImplementedError, zlib.error) as error:
        raise MscanError(f"{path} is truncated, or is not a MAT file of version 7 or earlier ({error})") from error
    if not set(variable_names) <= set(variables):
        actual = ", ".join(name for name in variables if not name.startswith("__")) or "nothing"
        raise MscanError(f"{path}: expected {', '.join(variable_names)}; found {actual}")
    return [variables[name] for name in variable_names]
