"""Checks that two features files hold the same queries, so that their scores can be compared pairwise."""

from collections import Counter
from pathlib import PurePosixPath

from mscan.data_prep.errors import MscanError
from mscan.tools.evaluation.features_file import FeaturesFile
from mscan.tools.evaluation.protocols import get_dataset_spec


def check_same_queries(baseline: FeaturesFile, other: FeaturesFile) -> None:
    """Raise ``MscanError`` unless two valid files have the same protocol, splits and queries, in any row order.

    The galleries may differ, except under a single-shot protocol, where the second view also probes.
    """
    if difference := _find_difference(baseline, other):
        raise MscanError(f"cannot compare {other.path} with {baseline.path}: {difference}; evaluate them separately")


def _find_difference(baseline: FeaturesFile, other: FeaturesFile) -> str | None:
    for name in ("protocol", "dataset_variant"):
        expected, actual = getattr(baseline.attributes, name), getattr(other.attributes, name)
        if expected and actual and expected != actual:
            return f"attribute {name} is {actual!r}, not {expected!r}"
    is_single_shot = get_dataset_spec(baseline).is_single_shot
    if is_single_shot and _list_splits(baseline) != _list_splits(other):
        return "the test identities of their splits differ"
    for group in ("query", "gallery") if is_single_shot else ("query",):
        if difference := _find_row_difference(baseline, other, group):
            return difference
    return None


def _list_splits(file: FeaturesFile) -> list[set[int]]:
    splits = file.read_splits()
    return [] if splits is None else [set(test_pids) for test_pids in splits.tolist()]


def _find_row_difference(baseline: FeaturesFile, other: FeaturesFile, group: str) -> str | None:
    expected_count, actual_count = baseline.get_row_count(group), other.get_row_count(group)
    if expected_count != actual_count:
        return f"it has {actual_count:,} {group} rows, not {expected_count:,}"
    with_names = f"{group}/names" in baseline and f"{group}/names" in other
    extra_rows = _count_rows(other, group, with_names) - _count_rows(baseline, group, with_names)
    if not extra_rows:
        return None
    pid, camera, name = min(extra_rows)
    example = f"pid {pid}, camera {camera}" + (f", name {name!r}" if name else "")
    return f"{extra_rows.total():,} of its {group} rows differ, such as ({example})"


def _count_rows(file: FeaturesFile, group: str, with_names: bool) -> Counter[tuple[int, int, str]]:
    """Count the (pid, camera, base name) of a group. The directory in a name depends on how the source was unpacked."""
    pids, cameras = (file.read_array(f"{group}/{name}").astype(int).ravel().tolist() for name in ("pids", "cameras"))
    names = [PurePosixPath(name).name for name in file.read_names(group)] if with_names else [""] * len(pids)
    return Counter(zip(pids, cameras, names, strict=True))
