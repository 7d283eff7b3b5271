import contextlib
import io
import logging
import re
from types import SimpleNamespace

import pytest

from mscan.tools import progress


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def capture_progress(monkeypatch):
    """A function that counts to 60 in steps of 10, on a fake clock, and returns what was written to ``stream``."""
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.seconds))

    def count_to_total(stream, seconds_per_step):
        with contextlib.redirect_stderr(stream), progress.Progress("body", 60) as reporter:
            for count in range(0, 61, 10):
                reporter.update(count, "loss 1.500")
                clock.seconds += seconds_per_step
        return stream.getvalue()

    return count_to_total


def test_terminal_shows_a_bar_with_status_and_remaining_time(capture_progress):
    output = capture_progress(FakeTerminal(), seconds_per_step=10)
    assert re.search(r"\rbody \|#+\d? +\| 30/60, loss 1\.500, 30 s left", output)
    assert re.search(r"\rbody \|#+\| 60/60, loss 1\.500 *\n$", output)


def test_terminal_without_a_size_shows_a_bar(capture_progress, monkeypatch):
    monkeypatch.setattr("fcntl.ioctl", lambda *_: bytes(8))  # TIOCGWINSZ: 0 rows and 0 columns
    assert "30/60, loss 1.500, 30 s left" in capture_progress(FakeTerminal(), seconds_per_step=10)


def test_other_streams_get_a_line_at_most_every_15_seconds(capture_progress):
    assert capture_progress(io.StringIO(), seconds_per_step=10).splitlines() == [
        "body: 10/60  loss 1.500, 50 s left",
        "body: 30/60  loss 1.500, 30 s left",
        "body: 50/60  loss 1.500, 10 s left",
        "body: 60/60  loss 1.500",
    ]


@pytest.mark.parametrize("stream_class", [FakeTerminal, io.StringIO])
def test_work_shorter_than_a_second_shows_nothing(capture_progress, stream_class):
    assert capture_progress(stream_class(), seconds_per_step=0.1) == ""


@pytest.mark.parametrize("stream_class", [FakeTerminal, io.StringIO])
def test_logger_level_silences_progress(capture_progress, stream_class, caplog):
    with caplog.at_level(logging.ERROR, logger="mscan"):
        assert capture_progress(stream_class(), seconds_per_step=10) == ""
