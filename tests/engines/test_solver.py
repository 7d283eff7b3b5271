import subprocess
import sys

import numpy as np
import pytest
import torch

from mscan.data_prep.errors import MscanError
from mscan.layers.batches import DataLayerConfig
from mscan.prototxt import nets
from mscan.prototxt.recipe import Recipe, StoreInfo
from mscan.prototxt.schema import TRAIN
from mscan.tools.engines.pytorch.batches import BatchLoader
from mscan.tools.engines.pytorch.devices import report_out_of_memory
from mscan.tools.engines.pytorch.solver import Solver
from mscan.tools.engines.pytorch.streams import assign_stream_indices
from mscan.tools.nets.graph import build_graph
from tests.engines.small_nets import CPU, copy_state, restore_solver, write_random_store, write_solver


@pytest.fixture(autouse=True)
def random_store(tmp_path):
    write_random_store(tmp_path)


def test_bf16_stays_near_fp32_and_keeps_fp32_master_weights(tmp_path):
    path = write_solver(tmp_path, "part", batch_size=16)
    fp32_solver, bf16_solver = Solver(path, CPU, torch.float32), Solver(path, CPU, torch.bfloat16)
    assert bf16_solver.run_step()[0].item() == pytest.approx(fp32_solver.run_step()[0].item(), rel=0.02)
    histories = [solver.optimiser.histories[0].numpy() for solver in (fp32_solver, bf16_solver)]
    assert 0.9 < np.corrcoef(*histories)[0, 1] < 1
    assert bf16_solver.parameters.values.dtype == torch.float32


def test_resumed_run_with_augmentation_and_dropout_equals_an_unbroken_one(tmp_path):
    path = write_solver(tmp_path, "body", keep_dropout=True, preset="strong", dropout=0.5)
    unbroken = Solver(path, CPU, torch.float32)
    unbroken.run_step()
    unbroken.write_snapshot()
    unbroken.run_step()
    resumed = restore_solver(tmp_path, iteration=1)
    resumed.run_step()
    np.testing.assert_equal(copy_state(resumed), copy_state(unbroken))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_step_never_reads_a_device_value_on_the_host(tmp_path, dtype):
    """A CUDA graph requires that. Tensors on the ``meta`` device have shapes but no values."""
    solver = Solver(write_solver(tmp_path, "fusion", preset="strong"), torch.device("meta"), dtype)
    losses = solver.run_step()
    assert (losses.is_meta, losses.shape, losses.dtype) == (True, (11,), torch.float32)


def test_cpu_step_does_not_import_the_gpu_kernels(tmp_path):
    script = "import sys\nfrom mscan.tools.engines.pytorch.__main__ import main\nmain()\nprint(*sys.modules)"
    command = [sys.executable, "-c", script, "-solver", write_solver(tmp_path, "body"), "-device", "cpu"]
    modules = subprocess.check_output(command, text=True).split()
    assert "mscan.tools.engines.pytorch.cpu_kernels" in modules
    assert "mscan.tools.engines.pytorch.cuda_kernels" not in modules


def test_streamed_batches_equal_resident_ones(tmp_path):
    config = DataLayerConfig(str(tmp_path), "train", 8, seed=2, erase=0.5)
    streamed, resident = BatchLoader(config, CPU, 0), BatchLoader(config, CPU, 2**30)
    for iteration in (0, 1, 2, 3, 9, 4):
        iterations = range(iteration, iteration + 1)
        assert all(map(torch.equal, streamed.load_batch(iterations), resident.load_batch(iterations), strict=True))


def test_independent_convolutions_get_separate_streams():
    graph = build_graph(nets.build_training_net(Recipe("fusion"), StoreInfo()), TRAIN)
    indices = {layer.name: index for layer, index in assign_stream_indices(graph.layers).items()}
    names = [f"{trunk}/conv2_d{dilation}" for trunk in ("body", "part1", "part2", "part3") for dilation in (1, 2, 3)]
    assert len({indices[name] for name in names}) == 12
    assert max(indices.values()) < 31  # PyTorch's pool has 32 streams, and the capture uses one.


def test_failed_allocation_is_reported_in_one_line():
    with pytest.raises(MscanError, match="cuda:1 is out of memory"), report_out_of_memory(torch.device("cuda:1")):
        raise torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate 2.00 GiB")


@pytest.mark.parametrize(
    ("file", "old", "new", "expected_name"),
    [
        ("net", '"ReLU"', '"ELU"', "ELU"),
        ("net", "pool: MAX", "pool: STOCHASTIC", "STOCHASTIC"),
        ("net", "num_output: 32", "num_output: 32 axis: 2", "axis"),
        ("net", 'type: "ReLU"', 'type: "ReLU" exclude { phase: TEST }', "exclude"),
        ("net", "lr_mult: 2.0", 'lr_mult: 2.0 name: "shared"', "name"),
        ("net", "batch_norm_param {", "batch_norm_param { use_global_stats: true", "use_global_stats"),
        ("net", '"xavier"', '"bilinear"', "bilinear"),
        ("net", '"xavier"', '"xavier" sparse: 3', "sparse"),
        ("net", "mscan.layers.shuffled_data", "other_module", "other_module"),
        ("solver", '"step"', '"cosine"', "cosine"),
        ("solver", "momentum:", 'regularization_type: "L1" momentum:', "regularization_type"),
        ("solver", "momentum:", 'type: "RMSProp" momentum:', "RMSProp"),
    ],
)
def test_unimplemented_field_is_rejected_by_name(tmp_path, file, old, new, expected_name):
    solver_path = write_solver(tmp_path, "body")
    path = tmp_path / f"{file}.prototxt"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(MscanError, match=f"{expected_name}.* is not implemented"):
        Solver(solver_path, CPU, torch.float32)
