"""The ``caffe`` binary aborts on a Python exception without printing it, so the layers print it first."""

from __future__ import annotations

import traceback
from contextlib import contextmanager
from typing import Iterator


@contextmanager
def print_exceptions() -> Iterator[None]:
    """Print the traceback of any exception and re-raise it. Decorates layer methods that validate input."""
    try:
        yield
    except Exception:
        traceback.print_exc()
        raise
