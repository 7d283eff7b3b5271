"""Messages and progress on stderr: a bar on a terminal, plain lines elsewhere.

``logging.getLogger("mscan").setLevel(logging.ERROR)`` silences both.
"""

import logging
import shutil
import sys
import time
from typing import Self

_DISPLAY_DELAY_SECONDS = 1.0
_BAR_INTERVAL_SECONDS = 0.2
_LINE_INTERVAL_SECONDS = 15.0
_BAR_FORMAT = "{desc} |{bar}| {n:,}/{total:,}{postfix}"


class _StderrHandler(logging.Handler):
    """Write to the current ``sys.stderr``. ``StreamHandler`` would keep the stream that was set at import time."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


logger = logging.getLogger("mscan")
if not logger.handlers:  # An application may have configured the logger before importing mscan.
    logger.addHandler(_StderrHandler())
    logger.propagate = False
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def format_duration(seconds: float) -> str:
    """Format a duration in the largest suitable unit, such as "45 s" or "2.5 h"."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    if seconds < 48 * 3600:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 86400:.1f} days"


class Progress:
    """A context manager that reports a count from ``initial`` to ``total``. The first second displays nothing."""

    def __init__(self, label: str, total: int, initial: int = 0) -> None:
        self._label = label
        self._total = total
        self._completed_count = initial
        self._status = ""
        # The rate is measured from the first update, which excludes an engine's start-up time.
        self._first_update: tuple[float, int] | None = None
        self._next_display_time = time.monotonic() + _DISPLAY_DELAY_SECONDS
        self._has_displayed = False
        self._bar = None
        if sys.stderr.isatty() and logger.isEnabledFor(logging.INFO):
            from tqdm import tqdm

            # An infinite delay leaves all drawing to ``_display``. The size is explicit, because tqdm draws nothing on
            # a terminal that reports 0 rows, as a container's may.
            self._bar = tqdm(desc=label, total=total, bar_format=_BAR_FORMAT, nrows=24, delay=float("inf"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *exception_details: object) -> None:
        if self._has_displayed and exception_type is None:
            self._display()
        if self._bar is not None:
            self._bar.close()
            if self._has_displayed:
                print(file=sys.stderr)

    def advance(self, count: int) -> None:
        self.update(self._completed_count + count)

    def update(self, completed_count: int, status: str = "") -> None:
        """Set the count and, unless ``status`` is empty, the text displayed after it."""
        now = time.monotonic()
        self._completed_count = completed_count
        self._status = status or self._status
        self._first_update = self._first_update or (now, completed_count)
        if now >= self._next_display_time and completed_count < self._total:
            self._next_display_time = now + (_LINE_INTERVAL_SECONDS if self._bar is None else _BAR_INTERVAL_SECONDS)
            self._display()

    def _format_remaining_time(self) -> str:
        if self._first_update is None:
            return ""
        start_time, start_count = self._first_update
        if not start_count < self._completed_count < self._total:
            return ""
        seconds_per_item = (time.monotonic() - start_time) / (self._completed_count - start_count)
        return f"{format_duration(seconds_per_item * (self._total - self._completed_count))} left"

    def _display(self) -> None:
        self._has_displayed = True
        details = ", ".join(filter(None, [self._status, self._format_remaining_time()]))
        if self._bar is None:
            logger.info(f"{self._label}: {self._completed_count:,}/{self._total:,}  {details}".rstrip())
        else:
            self._bar.ncols = shutil.get_terminal_size().columns - 1
            self._bar.n = self._completed_count
            self._bar.set_postfix_str(details)
