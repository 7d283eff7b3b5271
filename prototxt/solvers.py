"""Generates the solver of each model: SGD as in section 4.2 of the paper."""

from __future__ import annotations

from mscan.prototxt.recipe import MOMENTUM, RATE_DROP_FACTOR, Recipe, StoreInfo
from mscan.prototxt.schema import Message, SolverParameter


def build_solver(recipe: Recipe, store: StoreInfo, net_path: str, snapshot_prefix: str) -> Message:
    """Return the solver of ``recipe``. Short runs log, validate and snapshot at shorter intervals."""
    display_interval = min(20, max(1, recipe.iterations // 50))
    solver = SolverParameter(
        net=net_path,
        base_lr=recipe.rate,
        max_iter=recipe.iterations,
        momentum=MOMENTUM,
        weight_decay=recipe.weight_decay,
        display=display_interval,
        average_loss=display_interval,
        snapshot=min(5000, max(1, recipe.iterations // 10)),
        snapshot_prefix=snapshot_prefix,
        solver_mode="CPU",  # `caffe train -gpu 0` overrides it.
        random_seed=recipe.seed,
        test_initialization=False,  # BatchNorm has no statistics at iteration 0.
    )
    if recipe.rate_policy == "linear":
        solver.lr_policy = "poly"
        solver.power = 1
    else:
        solver.lr_policy = "step"
        solver.gamma = RATE_DROP_FACTOR
        solver.stepsize = recipe.step
    if store.validation_image_count:
        solver.test_iter.append(store.validation_image_count)
        solver.test_interval = min(1000, max(50, recipe.iterations // 4))
    return solver
