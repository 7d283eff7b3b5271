"""Parses ``train.log``, which both engines write in Caffe's format."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

# Caffe's softmax loss saturates at 87.3365, the negative logarithm of the smallest normal float32.
DIVERGENCE_THRESHOLD = 80.0

_LOSS = re.compile(r"Iteration (\d+)(?: \(.*\))?, loss = (\S+)")
_VALIDATION_START = re.compile(r"Iteration (\d+), Testing net")
_ACCURACY = re.compile(r"Test net output #\d+: accuracy = (\S+)")
_SNAPSHOT = re.compile(r"Snapshotting to binary proto file .*_iter_(\d+)\.caffemodel")
_HOLDOUT = re.compile(r"Iteration (\d+), held-out identities: rank-1 = ([\d.]+), mAP = ([\d.]+)")


class LogEvent(Enum):
    """What a line of the log reports."""

    LOSS = auto()
    VALIDATION_START = auto()
    ACCURACY = auto()
    SNAPSHOT_START = auto()
    HOLDOUT_SCORES = auto()


def format_holdout_line(iteration: int, rank1: float, mean_ap: float) -> str:
    """Return the log line for the scores, in percent, of the held-out identities."""
    return f"Iteration {iteration}, held-out identities: rank-1 = {rank1:.2f}, mAP = {mean_ap:.2f}"


@dataclass
class TrainingLog:
    """The logged values by iteration. Where a resumed run repeats an iteration, the later value is kept."""

    loss: dict[int, float] = field(default_factory=dict)
    accuracy: dict[int, float] = field(default_factory=dict)  # of the classifier on the validation images, 0..1
    holdout_rank1: dict[int, float] = field(default_factory=dict)  # on the held-out identities, in percent
    holdout_map: dict[int, float] = field(default_factory=dict)
    iteration: int = 0  # the last one that the engine logged

    def parse_line(self, line: str) -> LogEvent | None:
        """Record the values in ``line``, and return what it reports. Return None for any other line."""
        if match := _LOSS.search(line):
            self.iteration = int(match[1])
            self.loss[self.iteration] = float(match[2])
            return LogEvent.LOSS
        if match := _VALIDATION_START.search(line):
            self.iteration = int(match[1])
            return LogEvent.VALIDATION_START
        if match := _ACCURACY.search(line):
            self.accuracy[self.iteration] = float(match[1])
            return LogEvent.ACCURACY
        if match := _SNAPSHOT.search(line):
            self.iteration = int(match[1])
            return LogEvent.SNAPSHOT_START
        if match := _HOLDOUT.search(line):
            self.holdout_rank1[int(match[1])] = float(match[2])
            self.holdout_map[int(match[1])] = float(match[3])
            return LogEvent.HOLDOUT_SCORES
        return None

    def rewind(self, iteration: int) -> None:
        """Discard the values after ``iteration``, from which a run resumes."""
        self.iteration = iteration
        self.loss, self.accuracy, self.holdout_rank1, self.holdout_map = (
            {key: value for key, value in sorted(values.items()) if key <= iteration}
            for values in (self.loss, self.accuracy, self.holdout_rank1, self.holdout_map)
        )

    def format_status(self) -> str:
        """Format the most recently added values for the progress line, in constant time."""
        templates = [("loss {:.3f}", self.loss)]
        if self.holdout_map:  # These replace the accuracy, so that the line fits in 80 columns.
            templates += [("rank-1 {:.1f}", self.holdout_rank1), ("mAP {:.1f}", self.holdout_map)]
        else:
            templates += [("val. accuracy {:.1%}", self.accuracy)]
        return ", ".join(template.format(next(reversed(values.values()))) for template, values in templates if values)


def is_training_log(path: Path) -> bool:
    """Return whether ``path`` is a text file with at least one loss."""
    with path.open("rb") as file:
        return b"\0" not in file.read(1024) and bool(read_log(path).loss)


def read_log(path: Path) -> TrainingLog:
    log = TrainingLog()
    with path.open(encoding="utf-8", errors="replace") as lines:
        for line in lines:
            log.parse_line(line)
    return log
