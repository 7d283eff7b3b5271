import shutil
import signal
import subprocess
import sys
import textwrap

import pytest

from mscan.tools.engines.processes import start_process
from mscan.tools.runs.directory import RunDirectory
from mscan.tools.training import driver
from tests.support import (
    SHORT_RUN_ARGUMENTS,
    run_cli_expecting_error,
    run_cli_with_file_size_limit,
    start_cli,
    wait_until,
)
from tests.training.support import LONG_RUN_ARGUMENTS, create_fake_engine, delete_snapshots_after


def test_caffes_output_is_copied_to_the_log(get_run):
    run = RunDirectory(get_run("body"))
    assert list(run.read_log().loss) == [0, 1, 2, 3, 4]
    assert "solver.cpp" in run.log_path.read_text()


@pytest.mark.parametrize("engine", ["caffe", "torch"])
def test_engine_writes_a_snapshot_after_the_timeout(caffe, store, tmp_path, engine):
    script = """
        from mscan.tools import cli
        from mscan.tools.training import driver
        driver.SNAPSHOT_TIMEOUT_SECONDS = 0
        cli.main()
    """
    argv = ["train", "body", store, "--out", tmp_path, "--batch-size", "2", "--rate", "0", "--engine", engine]
    run = RunDirectory(tmp_path)
    command = [sys.executable, "-c", textwrap.dedent(script), *argv]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(run.list_snapshots, process)
        finally:
            process.kill()
    assert 0 < min(run.list_snapshots()) < run.read_solver().snapshot


@pytest.fixture
def empty_run(tmp_path):
    run = RunDirectory(tmp_path)
    run.solver_path.write_text("max_iter: 10 snapshot: 5")
    return run


def test_snapshot_is_not_requested_in_the_last_iteration(empty_run, monkeypatch):
    sent_signals = []
    monkeypatch.setattr(driver, "SNAPSHOT_TIMEOUT_SECONDS", -1)
    monkeypatch.setattr(subprocess.Popen, "send_signal", lambda _, number: sent_signals.append(number))
    engine = create_fake_engine("""
        for iteration in (7, 8, 9):
            print(f"Iteration {iteration}, loss = 1")
        print("Snapshotting to binary proto file snapshots/mscan_iter_10.caffemodel")
        print("Iteration 10, loss = 1")
    """)
    driver.run_engine(empty_run, engine, 0, "body", None)
    assert sent_signals.count(signal.SIGHUP) == 2


def test_unscheduled_snapshots_are_pruned_during_training(empty_run):
    engine = create_fake_engine("""
        for iteration in (1, 3, 5, 7, 10):
            for suffix in ("caffemodel", "solverstate"):
                open(f"snapshots/mscan_iter_{iteration}.{suffix}", "w").close()
            print(f"Snapshotting to binary proto file snapshots/mscan_iter_{iteration}.caffemodel")
    """)
    driver.run_engine(empty_run, engine, 0, "body", None)
    assert empty_run.list_snapshots() == [10, 7, 5]


@pytest.fixture
def terminate_with_fake_torch(store, tmp_path, monkeypatch):
    """A function that trains as a background job with ``script`` in place of PyTorch, sends SIGTERM once
    ``is_ready()``, and returns the exit status."""

    def terminate_training(script, is_ready):
        (tmp_path / "torch.py").write_text(textwrap.dedent(script))
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        command = "train", "body", store, "--out", tmp_path / "run", "--engine", "torch"
        with start_cli(*command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN)) as process:
            try:
                wait_until(is_ready, process)
                process.terminate()
                return process.wait(20)
            finally:
                process.kill()

    return terminate_training


def test_background_job_stops_while_its_engine_is_starting(terminate_with_fake_torch, tmp_path):
    # The real PyTorch discards a SIGINT only at one point of its import, which a test cannot hit reliably.
    script_ignoring_sigint = """
        import signal, time
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        open("loading", "w")
        time.sleep(60)
    """
    assert terminate_with_fake_torch(script_ignoring_sigint, (tmp_path / "run/loading").exists) == 143


def test_sigint_discarded_by_a_starting_engine_is_repeated(terminate_with_fake_torch, tmp_path):
    script_ignoring_first_sigint = """
        import signal, time
        signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, signal.SIG_DFL))
        print("a warning", flush=True)
        while signal.getsignal(signal.SIGINT) != signal.SIG_DFL:
            time.sleep(0.01)
        print("Iteration 0, loss = 1", flush=True)
        time.sleep(60)
    """
    log_path = tmp_path / "run/train.log"

    def has_logged_warning():
        return log_path.exists() and "a warning" in log_path.read_text()

    assert terminate_with_fake_torch(script_ignoring_first_sigint, has_logged_warning) == 143


def test_child_of_a_background_job_does_not_ignore_sigint():
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        child = start_process(["sleep", 5])
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    child.send_signal(signal.SIGINT)
    assert child.wait() == -signal.SIGINT


@pytest.mark.parametrize("engine", ["caffe", "torch"])
def test_divergence_stops_the_run(caffe, store, tmp_path, engine):
    command = "train", "body", store, "--out", tmp_path, *LONG_RUN_ARGUMENTS, "--rate", 1e6, "--engine", engine
    assert "diverged at iteration" in run_cli_expecting_error(*command)
    assert not (tmp_path / "model.caffemodel").exists()


def test_failure_inside_caffe_is_one_line_that_names_the_log(get_run, store, tmp_path):
    run = shutil.copytree(get_run("body"), tmp_path / "run")
    delete_snapshots_after(run, 0)
    net_path = run / "train_val.prototxt"
    net_path.write_text(net_path.read_text().replace('\\"train\\"', '\\"absent\\"'))
    message = run_cli_expecting_error("train", "body", store, "--out", run, *SHORT_RUN_ARGUMENTS)
    assert "has no absent subset" in message
    assert "train.log" in message


def test_unwritable_snapshot_does_not_finish_the_run(caffe, store, tmp_path):
    command = "train", "body", store, "--out", tmp_path, *SHORT_RUN_ARGUMENTS
    stderr, exit_status = run_cli_with_file_size_limit(500_000, *command)
    assert exit_status == 1
    assert stderr.splitlines()[-1].startswith("mscan: ")
    assert not (tmp_path / "model.caffemodel").exists()


@pytest.mark.parametrize("relative_path", ["", "build/tools/caffe"])
def test_users_own_caffe_build_is_used_with_its_gpu(tmp_path, monkeypatch, store, relative_path):
    (tmp_path / "python/caffe").mkdir(parents=True)
    fake_binary = tmp_path / "build/tools/caffe"
    fake_binary.parent.mkdir(parents=True)
    fake_binary.write_text('#!/bin/sh\necho "$PYTHONPATH $@"\n')
    fake_binary.chmod(0o755)
    monkeypatch.setenv("MSCAN_CAFFE", str(tmp_path / relative_path))
    message = run_cli_expecting_error("train", "body", store, "--out", tmp_path / "run")
    assert "training stopped at iteration 0" in message
    log_text = (tmp_path / "run/train.log").read_text()
    assert str(tmp_path / "python") in log_text
    assert log_text.endswith(" train -gpu 0 -solver solver.prototxt\n")


def test_parent_process_does_not_import_torch(store, tmp_path):
    script = "import sys; from mscan.tools import cli; cli.main(); assert 'torch' not in sys.modules"
    argv = ["train", "body", store, "--out", tmp_path, "--iterations", "1", "--batch-size", "2", "--engine", "torch"]
    subprocess.run([sys.executable, "-c", script, *argv], check=True)
