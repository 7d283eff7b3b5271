"""The real nets on 32 x 16 images, with batches that have no near ties, so that gradients compare strictly.

Rounding can flip a ReLU or a max pooling whose inputs nearly tie, which changes the gradients below it by percents.
A full-size batch has millions of such decisions. A small one has few enough that a seed without a near tie exists.
"""

import json
from unittest.mock import patch

import h5py
import numpy as np
import torch

from mscan.prototxt import nets, plus
from mscan.prototxt.recipe import Recipe, StoreInfo
from mscan.prototxt.solvers import build_solver
from mscan.prototxt.text import render_prototxt
from mscan.tools.engines.pytorch.operations import Operations
from mscan.tools.engines.pytorch.solver import Solver
from mscan.tools.nets import layer_types, passes
from tests.support import compute_relative_error

CPU = torch.device("cpu")
HEIGHT, WIDTH, CLASS_COUNT = 32, 16, 6
MARGIN_IN_STANDARD_DEVIATIONS = 6
# Thetas at which each of Eq. 2-4 is active for some part.
ACTIVE_THETAS = {"theta1": [0.9, 0.3, 0.5, -0.6], "theta2": [0.8, 0, 0.06, 0]}


def write_random_store(directory, size=(HEIGHT, WIDTH), image_count=24):
    rng = np.random.RandomState(0)
    for subset, count in (("train", image_count), ("val", CLASS_COUNT)):
        with h5py.File(directory / f"{subset}.h5", "w") as file:
            file["data"] = rng.randint(0, 256, (count, 3, *size), np.uint8)
            file["label"] = np.arange(count) % CLASS_COUNT


def write_solver(directory, model, keep_dropout=False, **overrides):
    """Write a net and a solver for the store in ``directory``, with a snapshot at each iteration."""
    recipe = Recipe.from_model(model, **{"iterations": 4, "step": 2, "batch_size": 4, "rate": 1e-3, **overrides})
    store = StoreInfo(str(directory), CLASS_COUNT, CLASS_COUNT)
    with patch.object(plus, "BLOCKS_PER_STAGE", 1):  # Rounding errors, and so near ties, grow with the depth.
        net = nets.build_training_net(recipe, store)
    for layer in net.layer:
        if layer.type == "Dropout" and not keep_dropout:
            layer.dropout_param.dropout_ratio = 0
        if layer.type == "Slice":
            layer.slice_param.slice_point[:] = [row * HEIGHT // 160 for row in layer.slice_param.slice_point]
        if layer.python_param.layer == "AffineSampler":
            layer.python_param.param_str = json.dumps({"height": HEIGHT, "width": WIDTH})
    (directory / "net.prototxt").write_text(render_prototxt(net))
    solver = build_solver(recipe, store, str(directory / "net.prototxt"), str(directory / "snapshot"))
    solver.test_interval = recipe.iterations - 1  # Caffe updates BatchNorm once more before its last validation.
    solver.snapshot = 1
    (directory / "solver.prototxt").write_text(render_prototxt(solver))
    return directory / "solver.prototxt"


def _compute_values(solver, layers, dtype):
    blobs = {name: [blob.to(dtype) for blob in blobs] for name, blobs in solver.parameters.get_blobs().items()}
    operations = Operations(layers, blobs, dtype, training=True)
    batch = solver.loader.load_batch(range(solver.iteration, solver.iteration + 1))
    values = dict(zip(solver.graph.inputs, batch, strict=True))
    for layer in layers:
        output = operations.run_layer(layer, [values[value] for value in layer.inputs])
        values.update(zip(layer.outputs, output if isinstance(output, tuple) else (output,), strict=True))
    return values


def _has_near_tie(solver):
    """Whether a ReLU or a max pooling of the next step is nearer to a tie than fp32 rounding errors in its input."""
    layers = passes.apply_passes(solver.graph, passes.POOLING_PASSES, [])
    exact_values, rounded_values = (_compute_values(solver, layers, dtype) for dtype in (torch.float64, torch.float32))
    for layer in layers:
        maps = exact_values[layer.inputs[0]]
        if isinstance(layer, layer_types.ReLU):
            margins = maps.abs()
        elif isinstance(layer, layer_types.Pooling):
            maxima = exact_values[layer.outputs[0]].repeat_interleave(2, 2).repeat_interleave(2, 3)
            maxima = maxima[:, :, : maps.shape[2], : maps.shape[3]]
            margins = (maxima - maps)[maxima > 0]
        else:
            continue
        min_margin = MARGIN_IN_STANDARD_DEVIATIONS * (maps - rounded_values[layer.inputs[0]]).std()
        if ((margins > 1e-12) & (margins < min_margin)).any():  # Every engine resolves an exact tie in the same way.
            return True
    return False


def _perturb_weights(solver):
    weights = solver.parameters.copy_weights()
    rng = np.random.RandomState(0)
    for name, blobs in weights.items():
        if len(blobs) == 2:
            blobs[1] = 0.1 * rng.randn(len(blobs[1]))
        if name.startswith("fc_theta"):  # A rounding error in theta would move every pixel of the crop.
            blobs[0] *= 0.03
        if name in ACTIVE_THETAS:
            blobs[0] = np.array(ACTIVE_THETAS[name])
    solver.parameters.load_weights(weights)


def write_tie_free_run(directory, model, step_count=1, **overrides):
    """Write a solver and ``snapshot_iter_0`` whose first ``step_count`` steps have no near tie, judged in float64."""
    write_random_store(directory)
    for seed in range(200):
        solver = Solver(write_solver(directory, model, seed=seed, **overrides), CPU, torch.float64, passes=())
        _perturb_weights(solver)
        solver.write_snapshot()
        solver.restore_snapshot(directory / "snapshot_iter_0.solverstate")
        while solver.iteration < step_count and not _has_near_tie(solver):
            solver.run_step()
        if solver.iteration == step_count:
            return directory
    raise AssertionError(f"no seed gives {step_count} steps of {model} without a near tie")


def restore_solver(directory, device=CPU, dtype=torch.float32, iteration=0, **options):
    solver = Solver(directory / "solver.prototxt", device, dtype, **options)
    solver.restore_snapshot(directory / f"snapshot_iter_{iteration}.solverstate")
    return solver


def copy_state(solver):
    """Return the weights and the momentum history, each a list in the order of ``solver.graph.blobs``."""
    parameters = solver.parameters
    return parameters.copy_arrays(parameters.values), parameters.copy_arrays(solver.optimiser.histories[0])


def compute_state_errors(graph, actual_state, expected_state):
    """Return the relative error of each blob's values and history.

    A bias whose effect a later BatchNorm removes has no gradient, so its history is rounding noise and is left out.
    """
    errors = {}
    layer_norms = {}
    for index, blob in enumerate(graph.blobs):
        name = f"{blob.layer_name} {index}"
        errors[f"{name} values"] = compute_relative_error(actual_state[0][index], expected_state[0][index])
        expected_history = expected_state[1][index]
        norm = np.linalg.norm(expected_history)
        if blob.is_learned and norm > 1e-4 * layer_norms.setdefault(blob.layer_name, norm):
            errors[f"{name} history"] = compute_relative_error(actual_state[1][index], expected_history)
    return errors


def assert_states_agree(graph, actual_state, expected_state, tolerance=1e-4):
    errors = compute_state_errors(graph, actual_state, expected_state)
    excessive_errors = {name: error for name, error in errors.items() if not error < tolerance}
    assert not excessive_errors, excessive_errors
