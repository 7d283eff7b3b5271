"""Rough durations of jobs, scaled from the measurements of docs/speed.md."""

import math
from functools import cache

from mscan.data_prep.parallel import get_cpu_count
from mscan.prototxt import nets
from mscan.prototxt.recipe import Recipe
from mscan.prototxt.schema import TEST
from mscan.tools.engines.choice import Engine
from mscan.tools.nets.cost import Cost, compute_cost
from mscan.tools.nets.graph import build_graph

# The body net at batch size 64, with the PyTorch engine in bf16. Every other GPU estimate is scaled from it.
GPU_SECONDS_PER_ITERATION = 0.0012

# On the benchmark's CPU, by (engine, precision), for the two reference models.
REFERENCE_MODELS = ("body", "fusion")
TRAINING_MILLISECONDS_PER_ITERATION = {
    ("caffe", "fp32"): (1_325, 4_120),
    ("torch", "fp32"): (187, 747),
    ("torch", "bf16"): (101, 457),
}
EXTRACTION_IMAGES_PER_SECOND = {
    ("caffe", "fp32"): (237, 65),
    ("torch", "fp32"): (997, 279),
    ("torch", "bf16"): (1_691, 445),
}
_PREPARATION_SECONDS_PER_IMAGE = 0.00023
_REFERENCE_BATCH_SIZE = 64
_REFERENCE_CPU_COUNT = 2
_CPU_SCALING_EXPONENT = 0.7  # Assumed, not measured: speed grows sublinearly with the core count.


@cache
def compute_model_cost(model: str) -> Cost:
    """Return the parameter and multiply-add counts of the default deploy net of the architecture ``model``."""
    return compute_cost(build_graph(nets.build_deploy_net(Recipe.from_model(model)), TEST))


def _interpolate_by_cost(model: str, reference_values: tuple[float, float]) -> float:
    """Return the value for ``model`` of the power law in multiply-adds that fits the two reference models."""
    first_cost, second_cost = (compute_model_cost(name).multiply_add_count for name in REFERENCE_MODELS)
    first_value, second_value = reference_values
    exponent = math.log(second_value / first_value) / math.log(second_cost / first_cost)
    return first_value * math.pow(compute_model_cost(model).multiply_add_count / first_cost, exponent)


def _estimate_gpu_speedup() -> float:
    return TRAINING_MILLISECONDS_PER_ITERATION["torch", "bf16"][0] / 1000 / GPU_SECONDS_PER_ITERATION


def _estimate_cpu_speedup() -> float:
    return math.pow(get_cpu_count() / _REFERENCE_CPU_COUNT, _CPU_SCALING_EXPONENT)


def estimate_preparation_seconds(image_count: int) -> float:
    return _PREPARATION_SECONDS_PER_IMAGE * image_count


def estimate_training_seconds(recipe: Recipe, engine: Engine, uses_gpu: bool) -> float:
    reference_milliseconds = TRAINING_MILLISECONDS_PER_ITERATION[engine.name, engine.precision]
    iteration_seconds = _interpolate_by_cost(recipe.model, reference_milliseconds) / 1000
    seconds = iteration_seconds * recipe.iterations * recipe.batch_size / _REFERENCE_BATCH_SIZE
    if uses_gpu:
        return seconds / _estimate_gpu_speedup()
    # `caffe train` is single-threaded outside BLAS.
    return seconds if engine.name == "caffe" else seconds / _estimate_cpu_speedup()


def estimate_extraction_seconds(model: str, image_count: int, engine: Engine, uses_gpu: bool) -> float:
    images_per_second = _interpolate_by_cost(model, EXTRACTION_IMAGES_PER_SECOND[engine.name, engine.precision])
    speedup = _estimate_gpu_speedup() if uses_gpu else _estimate_cpu_speedup()
    return image_count / images_per_second / speedup
