"""Argument types and options that several commands share."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mscan.tools.engines.choice import ENGINE_NAMES, PRECISIONS, Engine


def _create_parser[T](convert: Callable[[str], T], expected: str, is_valid: Callable[[T], bool]) -> Callable[[str], T]:
    """Return an argparse ``type`` that converts its text and rejects a value that fails ``is_valid``."""

    def parse_value(text: str) -> T:
        try:
            value = convert(text)
            if is_valid(value):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {expected}")

    return parse_value


def _create_choice_parser(*choices: str) -> Callable[[str], str]:
    return _create_parser(str, " or ".join(choices), choices.__contains__)


# Caffe stores iteration counts as int32.
parse_count = _create_parser(int, "an integer from 1 to 2,000,000,000", lambda value: 1 <= value <= 2e9)
parse_seed = _create_parser(int, "an integer from 0 to 2,000,000,000", lambda value: 0 <= value <= 2e9)
parse_batch_size = _create_parser(int, "an integer from 1 to 1,024", lambda value: 1 <= value <= 1024)
parse_non_negative = _create_parser(float, "a finite, non-negative number", lambda value: 0 <= value < 1e30)
parse_ratio = _create_parser(float, "a number in the range [0, 1)", lambda value: 0 <= value < 1)
parse_fraction = _create_parser(float, "a number in the range [0, 1]", lambda value: 0 <= value <= 1)


def parse_boolean(text: str) -> bool:
    return _create_choice_parser("true", "false")(text.lower()) == "true"


@dataclass(frozen=True)
class RecipeOption:
    parse: Callable[[str], Any]
    help: str


# By field of ``Recipe``.
RECIPE_OPTIONS = {
    "iterations": RecipeOption(parse_count, "number of iterations"),
    "rate": RecipeOption(parse_non_negative, "initial learning rate"),
    "rate_policy": RecipeOption(
        _create_choice_parser("step", "linear"),
        "step: divide the rate by 10 every --step iterations; linear: decay to 0",
    ),
    "step": RecipeOption(parse_count, "iterations between the rate drops of the step policy"),
    "batch_size": RecipeOption(parse_batch_size, "images in a batch"),
    "weight_decay": RecipeOption(parse_non_negative, "coefficient of the L2 penalty"),
    "dropout": RecipeOption(parse_ratio, "dropout ratio of the feature"),
    "inside_weight": RecipeOption(parse_non_negative, "loss weight of Eq. 4"),
    "theta_start": RecipeOption(_create_choice_parser("priors", "zero"), "initial theta of the parts: priors or zero"),
    "seed": RecipeOption(parse_seed, "seed of the initial weights, the batch order, augmentation and dropout"),
    "shift": RecipeOption(parse_fraction, "largest random shift, as a fraction of the width; half of it vertically"),
    "zoom": RecipeOption(parse_ratio, "largest relative random change of scale"),
    "erase": RecipeOption(parse_fraction, "probability of erasing a random box"),
    "jitter": RecipeOption(parse_ratio, "largest relative random change of brightness, contrast and saturation"),
    "label_smoothing": RecipeOption(parse_ratio, "share of the target probability that is spread over all classes"),
    "feature_norm": RecipeOption(parse_boolean, "true: BatchNorm between the feature and a classifier without bias"),
    "statistics_window": RecipeOption(
        parse_count, "iterations that BatchNorm's statistics average, limited to a twentieth of the run"
    ),
}


def format_flag(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def get_recipe_overrides(args: argparse.Namespace) -> dict[str, Any]:
    """Return the values of the ``RECIPE_OPTIONS`` that were given, by field name."""
    values = {name: getattr(args, name, None) for name in RECIPE_OPTIONS}
    return {name: value for name, value in values.items() if value is not None}


def add_overwrite_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")


def add_boxes_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--boxes", choices=("labeled", "detected"), help="CUHK03's bounding boxes (default: detected)")


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL_DIR",
        help="a finished run directory, a .caffemodel, or a shipped model such as market1501-fusion",
    )


def add_engine_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("engine")
    group.add_argument(
        "--engine",
        choices=ENGINE_NAMES,
        default=Engine.name,
        help="real Caffe, or the faster PyTorch interpreter of the same files (default: %(default)s)",
    )
    group.add_argument(
        "--device", default=Engine.device, help="cpu, cuda or cuda:N (default: a GPU if the engine can use one)"
    )
    group.add_argument(
        "--precision",
        choices=PRECISIONS,
        default=Engine.precision,
        help="precision of the convolutions; bf16 needs --engine torch (default: %(default)s)",
    )


def create_engine(args: argparse.Namespace) -> Engine:
    return Engine(args.engine, args.device, args.precision)
