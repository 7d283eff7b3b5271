"""Converts errors and signals into one line on stderr and an exit status."""

import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from mscan.data_prep.errors import MscanError

# By shell convention, 128 plus the number of the signal.
_SIGINT_STATUS, _SIGPIPE_STATUS, _SIGTERM_STATUS = 130, 141, 143


class _TerminationRequest(KeyboardInterrupt):
    """SIGTERM, which is handled like Ctrl-C."""


def _raise_termination_request(*_: object) -> NoReturn:
    raise _TerminationRequest


def format_error(error: BaseException) -> str:
    """Return the message of ``error`` as one line."""
    message = str(error)
    if isinstance(error, OSError) and error.filename:
        message = f"{error.filename}: {error.strerror}"
    return " ".join(message.splitlines())


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Exit without a traceback if the block raises ``MscanError`` or ``OSError``, or receives SIGINT or SIGTERM."""
    previous_handler = signal.signal(signal.SIGTERM, _raise_termination_request)
    warnings.filterwarnings("ignore", module="PIL")  # An image is either decoded or rejected with an MscanError.
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # As in `mscan search ... | head`. Redirect stdout, or the flush at exit fails again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_SIGPIPE_STATUS)
    except (MscanError, OSError) as error:
        sys.exit(f"mscan: {format_error(error)}")
    except KeyboardInterrupt as interrupt:
        print("mscan: interrupted", file=sys.stderr)
        sys.exit(_SIGTERM_STATUS if isinstance(interrupt, _TerminationRequest) else _SIGINT_STATUS)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
