"""The PyTorch engine on a GPU, against the same engine on a CPU."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from mscan.tools.engines.pytorch.devices import select_device
from mscan.tools.engines.pytorch.solver import Solver
from tests.engines.small_nets import (
    CPU,
    assert_states_agree,
    copy_state,
    restore_solver,
    write_random_store,
    write_solver,
    write_tie_free_run,
)
from tests.support import compute_relative_error

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def gpu():
    return select_device("cuda", "fp32")[0]


@pytest.mark.parametrize("model", ["body", "fusion", "part-rigid", "mscan-4", "plus"])
def test_loss_gradients_and_statistics_equal_the_cpus(gpu, tmp_path, model):
    write_tie_free_run(tmp_path, model)
    cpu_solver, gpu_solver = restore_solver(tmp_path), restore_solver(tmp_path, gpu)
    assert gpu_solver.run_step().tolist() == pytest.approx(cpu_solver.run_step().tolist(), rel=1e-4)
    assert_states_agree(cpu_solver.graph, copy_state(gpu_solver), copy_state(cpu_solver))
    assert gpu_solver.run_validation() == pytest.approx(cpu_solver.run_validation(), rel=1e-3)


def test_snapshots_resume_across_devices(gpu, tmp_path):
    write_tie_free_run(tmp_path, "body", step_count=3)
    unbroken = restore_solver(tmp_path)
    for iteration, device in enumerate([gpu, CPU, gpu]):
        unbroken.run_step()
        resumed = restore_solver(tmp_path, device, iteration=iteration)
        resumed.run_step()
        resumed.write_snapshot()
    assert_states_agree(unbroken.graph, copy_state(resumed), copy_state(unbroken))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_full_size_step_stays_near_the_cpus(gpu, tmp_path, dtype):
    """At this size each Triton program loops over several blocks. The classifier lies above every near tie."""
    write_random_store(tmp_path, (160, 64))
    path = write_solver(tmp_path, "body", batch_size=16)
    cpu_solver, gpu_solver = Solver(path, CPU, torch.float32), Solver(path, gpu, dtype)
    tolerance = 1e-4 if dtype == torch.float32 else 0.05
    assert gpu_solver.run_step()[0].item() == pytest.approx(cpu_solver.run_step()[0].item(), rel=tolerance)
    actual, expected = copy_state(gpu_solver)[1], copy_state(cpu_solver)[1]
    assert compute_relative_error(actual[-2], expected[-2]) < tolerance
    assert np.corrcoef(actual[0].ravel(), expected[0].ravel())[0, 1] > (0.999 if dtype == torch.float32 else 0.9)


def test_streams_do_not_change_the_result(gpu, tmp_path, monkeypatch):
    """A race between streams would change bits."""
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    write_random_store(tmp_path, (160, 64))
    path = write_solver(tmp_path, "fusion", keep_dropout=True, batch_size=64, step=1000)
    weights = []
    for use_streams in (False, True):
        solver = Solver(path, gpu, torch.bfloat16, use_streams=use_streams)
        for _ in range(50):
            solver.run_step()
        weights.append(solver.parameters.values)
    assert torch.equal(*weights)


def test_dropout_mask_changes_with_the_iteration_and_survives_a_resume(gpu, tmp_path):
    write_random_store(tmp_path, image_count=1)
    path = write_solver(tmp_path, "body", keep_dropout=True, rate=0)
    path.with_name("net.prototxt").write_text(path.with_name("net.prototxt").read_text().replace(', \\"seed\\": 1', ""))
    unbroken, resumed = Solver(path, gpu, torch.float32), Solver(path, gpu, torch.float32)
    losses = [unbroken.run_step()[0].item() for _ in range(3)]
    resumed.iteration = 2
    assert resumed.run_step()[0].item() == pytest.approx(losses[2], rel=1e-5)
    assert losses[1] != pytest.approx(losses[2], rel=1e-3)


def test_store_that_exceeds_gpu_memory_is_streamed(gpu, tmp_path, monkeypatch):
    write_tie_free_run(tmp_path, "body", step_count=3)
    resident = restore_solver(tmp_path, gpu)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
    streamed = restore_solver(tmp_path, gpu)
    for _ in range(3):
        resident.run_step()
        streamed.run_step()
    assert_states_agree(resident.graph, copy_state(streamed), copy_state(resident))


def test_out_of_memory_is_one_line(tmp_path):
    write_random_store(tmp_path, (160, 64))
    path = write_solver(tmp_path, "body", batch_size=1024)
    script = """
import torch
from mscan.tools.engines.pytorch.__main__ import main
torch.cuda.set_per_process_memory_fraction(2**29 / torch.cuda.mem_get_info()[1])
main()
"""
    command = [sys.executable, "-c", script, "-solver", path, "-device", "cuda"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("Error: cuda:0 is out of memory; lower --batch-size")
