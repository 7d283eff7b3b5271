"""Runners on real Dask workers, all on the loopback interface. GPUs are mocked: the jobs run on the CPU."""

import os
import signal
import socket
import ssl
import sys
from pathlib import Path

import pytest
from distributed import Client, LocalCluster, Security
from distributed.comm import connect

from mscan.data_prep.specs import DatasetConfig
from mscan.tools.engines import choice
from mscan.tools.engines.choice import Engine
from mscan.tools.extraction.job import ExtractJob
from mscan.tools.reproduction import cluster, gpus
from mscan.tools.reproduction.execution import Runner
from mscan.tools.reproduction.job_process import decode_job, encode_job
from mscan.tools.runs.directory import RunDirectory
from mscan.tools.training.job import TrainJob
from mscan.tools.training.preparation import PrepareJob
from tests import layouts
from tests.reproduction.support import (
    MINIMAL_RUN_ARGUMENTS,
    build_market_argv,
    list_measured_labels,
    list_paper_labels,
    read_table,
)
from tests.support import read_hdf5_dataset, run_cli, run_cli_expecting_error, start_cli, wait_until

LOOPBACK_HOST = "127.0.0.1"


def start_loopback_cluster(worker_count):
    return LocalCluster(
        host=LOOPBACK_HOST, n_workers=worker_count, threads_per_worker=1, dashboard_address=f"{LOOPBACK_HOST}:0"
    )


@pytest.fixture(autouse=True)
def restore_environment(monkeypatch):
    """Dask's nanny sets these variables in the process that starts it."""
    for name in (
        "MALLOC_TRIM_THRESHOLD_",
        "OMP_NUM_THREADS",
        "MKL_NUM_THREADS",
        "OPENBLAS_NUM_THREADS",
        "PYTHONHASHSEED",
    ):
        if name not in os.environ:
            monkeypatch.setenv(name, "")
            monkeypatch.delenv(name)


@pytest.fixture
def mock_gpus(monkeypatch):
    def set_gpus(device_count, visible_devices=None):
        monkeypatch.setattr(gpus, "count_cuda_devices", lambda: device_count)
        monkeypatch.setattr(gpus, "has_cuda_support", lambda engine: True)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible_devices is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)

    return set_gpus


@pytest.mark.parametrize(
    "job",
    [
        PrepareJob(dataset=DatasetConfig("cuhk03", "labeled"), source=Path("a b"), output_path=Path("store")),
        TrainJob(
            model="fusion",
            store_path=Path("store"),
            output_path=Path("run"),
            engine=Engine("torch", "cuda", "bf16"),
            overrides={"rate": 0.5, "seed": 2},
            weights=("body", "part"),
        ),
        ExtractJob(model=os.fsdecode(b"caf\xe9"), source=Path(os.fsdecode(b"caf\xe9")), output_path=Path("f.h5")),
    ],
)
def test_job_survives_json_encoding(job):
    assert decode_job(encode_job(job)) == job


@pytest.mark.parametrize(
    ("device", "device_count", "visible_devices", "expected"),
    [
        ("auto", 0, None, []),
        ("auto", 3, None, ["0", "1", "2"]),
        ("cuda", 2, "5, GPU-abc", ["5", "GPU-abc"]),
        ("auto", 1, "2,-1,3", ["2"]),
        ("cuda:1", 2, "5,7", ["7"]),
        ("cpu", 2, None, []),
    ],
)
def test_device_option_selects_from_the_visible_gpus(mock_gpus, device, device_count, visible_devices, expected):
    mock_gpus(device_count, visible_devices)
    assert gpus.list_usable_gpus(Engine("torch", device)) == expected


def test_cpu_build_of_caffe_uses_no_gpu(caffe, monkeypatch):
    if not caffe.is_managed:
        pytest.skip("a user's build may support CUDA")
    monkeypatch.setattr(gpus, "count_cuda_devices", lambda: 2)
    assert gpus.list_usable_gpus(Engine("caffe")) == []


def test_one_gpu_needs_no_dask(mock_gpus, market, market_output_copy, monkeypatch):
    mock_gpus(1)
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.delattr(cluster, "run_steps_on_gpus")
    assert "Table 9" in run_cli(*build_market_argv(market, market_output_copy, [9]))


def test_several_gpus_without_dask_use_one_and_name_the_extra(mock_gpus, monkeypatch, capsys):
    mock_gpus(4)
    monkeypatch.setattr(choice, "find_spec", lambda name: None)
    assert Runner.from_engine(Engine()).gpu_ids == ("0",)
    assert "[cluster] extra" in capsys.readouterr().err


def test_each_gpu_runs_one_job_at_a_time(mock_gpus, caffe, market, tmp_path, monkeypatch, capsys):
    mock_gpus(2, "3,5")
    monkeypatch.delenv("OMP_NUM_THREADS")
    start_job_process = cluster.start_job_process
    processes_by_gpu = {}

    def start_and_record_process(environment):
        assert "OMP_NUM_THREADS" not in environment
        earlier_processes = processes_by_gpu.setdefault(environment["CUDA_VISIBLE_DEVICES"], [])
        assert all(process.returncode == 0 for process in earlier_processes)
        earlier_processes.append(start_job_process(environment))
        return earlier_processes[-1]

    monkeypatch.setattr(cluster, "start_job_process", start_and_record_process)
    run_cli(*build_market_argv(market, tmp_path, [9]))
    assert sorted(processes_by_gpu) == ["3", "5"] and "on 2 GPUs" in capsys.readouterr().err
    assert list_measured_labels(tmp_path, 9) == list_paper_labels(9)


def test_local_gpu_cluster_rejects_a_client_without_its_certificate(monkeypatch):
    def connect_with_other_certificate(client, steps, gpu_ids):
        security = Security.temporary()
        connection_arguments = security.get_connection_args("client")
        connection_arguments["ssl_context"].verify_mode = ssl.CERT_NONE  # Only the server's check is under test.
        client.sync(connect, client.scheduler.address, timeout=1, **connection_arguments)

    monkeypatch.setattr(cluster, "_schedule_steps", connect_with_other_certificate)
    with pytest.raises(OSError, match=r"UNKNOWN_CA|closed"):
        cluster.run_steps_on_gpus([], ["0", "1"])


def test_error_of_a_job_is_reported_with_its_step(mock_gpus, market, tmp_path):
    mock_gpus(2)
    (tmp_path / "stores/market1501").mkdir(parents=True)
    (tmp_path / "stores/market1501/notes.txt").touch()
    message = run_cli_expecting_error(*build_market_argv(market, tmp_path, [9]))
    assert message.startswith("mscan: prepare market1501: ") and str(tmp_path / "stores/market1501") in message


def test_unreachable_scheduler_is_reported(market, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as bound_socket:  # It does not listen, so connections are refused.
        bound_socket.bind((LOOPBACK_HOST, 0))
        address = f"tcp://{LOOPBACK_HOST}:{bound_socket.getsockname()[1]}"
        message = run_cli_expecting_error(*build_market_argv(market, tmp_path, [9]), "--cluster", address)
    assert f"--cluster {address}: cannot connect" in message


def test_thread_limits_of_the_nanny_do_not_reach_jobs(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "6")
    with start_loopback_cluster(1) as local_cluster, Client(local_cluster) as client:
        [worker_value] = client.run(lambda: os.environ["OMP_NUM_THREADS"]).values()
        [environment] = client.run(lambda dask_worker: cluster.build_job_environment(dask_worker)).values()
    assert worker_value == "1"
    assert "OMP_NUM_THREADS" not in environment and environment["OPENBLAS_NUM_THREADS"] == "6"


def test_interrupted_client_stops_its_training_at_a_snapshot(caffe, market, tmp_path):
    run = RunDirectory(tmp_path / "runs/market1501-part")
    with start_loopback_cluster(1) as local_cluster:
        options = ["--cluster", local_cluster.scheduler_address, "--iterations", "part=100000"]
        process = start_cli(*build_market_argv(market, tmp_path, [9]), *options)
        wait_until(lambda: run.read_log().loss, process)
        process.send_signal(signal.SIGINT)
        stderr = process.communicate()[1]
        assert process.returncode == 130 and "Traceback" not in stderr, stderr
        assert run.list_snapshots() and not run.is_finished()


def test_cuhk03_table_on_a_cluster_survives_a_killed_worker(caffe, tmp_path):
    source = tmp_path / "cuhk03"
    layouts.write_cuhk03(source)
    output = tmp_path / "output"
    with start_loopback_cluster(2) as local_cluster, Client(local_cluster) as client:
        options = ["--cluster", local_cluster.scheduler_address, *MINIMAL_RUN_ARGUMENTS, "--iterations", "body=20"]
        process = start_cli("reproduce", "--table", 4, "--cuhk03", source, "--out", output, *options)
        wait_until(lambda: any(output.glob("runs/*-body-*/snapshots/*")), process)
        training_workers = [worker for worker, keys in client.processing().items() if "train" in " ".join(keys)]
        killed_pid = client.run(os.getpid)[training_workers[0]]
        os.kill(killed_pid, signal.SIGKILL)
        stderr = process.communicate()[1]
        assert process.returncode == 0, stderr
        assert killed_pid not in client.run(os.getpid).values()
    assert list_measured_labels(output, 4) == list_paper_labels(4)
    assert "mean of 2 splits" in read_table(output, 4)["rows"][2]["method"]
    run = output / "runs/cuhk03-labeled-body-split02"
    assert read_hdf5_dataset(output / f"features/{run.name}.caffe.h5", "splits").tolist() == [[2, 6, 8]]
    message = run_cli_expecting_error("extract", run, source, "--out", tmp_path / "features.h5", "--split", 1)
    assert "test identities" in message
