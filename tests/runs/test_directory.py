import pytest

from mscan.tools.runs.directory import RunDirectory


def create_run(path, snapshot_interval, iterations):
    run = RunDirectory(path)
    run.solver_path.write_text(f"max_iter: 40 snapshot: {snapshot_interval}")
    run.snapshot_directory.mkdir()
    for iteration in iterations:
        for suffix in ("caffemodel", "solverstate"):
            (path / f"snapshots/mscan_iter_{iteration}.{suffix}").touch()
    return run


@pytest.mark.parametrize(
    ("snapshot_interval", "is_finished", "expected_iterations"),
    [(10, False, [10, 20, 23, 27, 29]), (10, True, [10, 20, 27, 29]), (0, False, [23, 27, 29])],
)
def test_pruning_deletes_only_older_unscheduled_snapshots(
    tmp_path, snapshot_interval, is_finished, expected_iterations
):
    run = create_run(tmp_path, snapshot_interval, [3, 10, 17, 20, 23, 27, 29])
    if is_finished:
        run.weights_path.touch()
    run.prune_snapshots(27)
    suffixes = ("caffemodel", "solverstate")
    expected_names = {f"mscan_iter_{iteration}.{suffix}" for iteration in expected_iterations for suffix in suffixes}
    assert {path.name for path in run.snapshot_directory.iterdir()} == expected_names


def test_pruning_keeps_files_with_other_names(tmp_path):
    run = create_run(tmp_path, 10, [1, 2, 3])
    paths = [run.snapshot_directory / name for name in ("best.caffemodel", "mscan_iter_1.solverstate.bak")]
    for path in paths:
        path.touch()
    run.prune_snapshots(3)
    assert all(path.exists() for path in paths)


@pytest.mark.parametrize(("iterations", "expected_fraction"), [([], 0), ([9, 10], 0.25)])
def test_completed_fraction_is_that_of_the_newest_snapshot(tmp_path, iterations, expected_fraction):
    assert create_run(tmp_path, 10, iterations).get_completed_fraction() == expected_fraction
