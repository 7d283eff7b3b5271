"""``settings.json``: how a run was trained, and on which data. Field names are the stored keys."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from mscan.data_prep.json_files import read_json, write_json
from mscan.data_prep.specs import DatasetConfig
from mscan.prototxt.recipe import Recipe


@dataclass(frozen=True)
class TrainingSegment:
    """The engine that ran from one iteration on. Unlike the other settings, it may change on resuming."""

    first_iteration: int
    engine: str
    precision: str


@dataclass(frozen=True)
class Settings:
    recipe: Recipe
    dataset: DatasetConfig
    split: int | None
    fingerprint: str  # of the prepared store
    started_from: tuple[str, ...]  # the SHA-256 of each weights file
    fine_tuned: bool
    stretches: tuple[TrainingSegment, ...]
    people: tuple[str, ...] = ()  # for a user's dataset, the names of the training identities
    requested_recipe: Recipe | None = None  # the command's, if the solver or net that ran differs from it
    source_digest: str | None = None  # of a user's own solver and net

    @classmethod
    def read_file(cls, path: Path) -> Self:
        return read_json(path, cls)

    def write_file(self, path: Path) -> None:
        fields = asdict(self)
        for name in ("requested_recipe", "source_digest"):
            if fields[name] is None:
                del fields[name]
        write_json(path, fields)

    def add_segment(self, segment: TrainingSegment) -> Self:
        """Return a copy in which ``segment`` replaces the segments that start at or after its first iteration."""
        segments = [earlier for earlier in self.stretches if earlier.first_iteration < segment.first_iteration]
        if not segments or (segments[-1].engine, segments[-1].precision) != (segment.engine, segment.precision):
            segments.append(segment)
        return replace(self, stretches=tuple(segments))

    def describe_engines(self) -> str:
        return ", then ".join(f"{segment.engine} {segment.precision}" for segment in self.stretches)

    def describe_difference(self, requested: Settings) -> str | None:
        """Describe the first setting in which ``requested`` differs from these stored ones, or return None."""
        if requested.fingerprint != self.fingerprint:
            return f"store fingerprint {self.fingerprint[:12]}, but DATA has {requested.fingerprint[:12]}"
        if requested.recipe.model != self.recipe.model:
            return f"model={self.recipe.model}, but MODEL is {requested.recipe.model}"
        if requested.source_digest != self.source_digest:
            return "another solver or net than MODEL"
        if requested.started_from != self.started_from:
            return "other initial weights than --weights"
        stored_values = {**asdict(self.requested_recipe or self.recipe), "split": self.split}
        requested_values = {**asdict(requested.recipe), "split": requested.split}
        for name, stored_value in stored_values.items():
            is_extension = name == "iterations" and requested_values[name] > stored_value
            if requested_values[name] != stored_value and not is_extension:
                return f"{name}={stored_value}, but --{name.replace('_', '-')} is {requested_values[name]}"
        return None
