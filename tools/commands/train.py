"""Train a model on a prepared store with `caffe train`, or with the faster PyTorch engine. Repeating the command
resumes the run from its latest valid snapshot."""

import argparse
from pathlib import Path

from mscan.prototxt.recipe import ARCHITECTURES, FINE_TUNING_DEFAULTS, PRESETS, Recipe
from mscan.tools.commands import arguments


def _describe_default(field_name: str) -> str:
    """Return the paper's value of a ``Recipe`` field, and each case in which the default differs."""
    cases = {f"with --recipe {name}": values for name, values in PRESETS.items()}
    cases |= {f"for {name}": architecture.defaults for name, architecture in ARCHITECTURES.items()}
    cases["when fine-tuning"] = FINE_TUNING_DEFAULTS
    descriptions = [str(getattr(Recipe, field_name))]
    descriptions += [f"{values[field_name]} {case}" for case, values in cases.items() if field_name in values]
    return f"(default: {'; '.join(descriptions).lower()})"


def _add_recipe_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("recipe")
    exceptions = [f"{model.preset} for {name}" for name, model in ARCHITECTURES.items() if model.preset != "paper"]
    default = "; ".join(["paper", *exceptions])
    group.add_argument(
        "--recipe",
        choices=PRESETS,
        help=f"the defaults of the options below; strong is not the paper's (default: {default})",
    )
    for name, option in arguments.RECIPE_OPTIONS.items():
        help_text = f"{option.help} {_describe_default(name)}"
        group.add_argument(arguments.format_flag(name), metavar="VALUE", type=option.parse, help=help_text)


def _parse_model(text: str) -> str:
    if text not in ARCHITECTURES and not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a solver file nor one of {', '.join(ARCHITECTURES)}")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", type=_parse_model, help=f"{', '.join(ARCHITECTURES)}, or your own solver.prototxt"
    )
    parser.add_argument("data", metavar="DATA", type=Path, help="a store from `mscan prepare`")
    parser.add_argument("--out", metavar="RUN", type=Path, required=True, help="the run directory")
    parser.add_argument(
        "--weights",
        metavar="MODEL_DIR",
        nargs="+",
        default=[],
        help="the body and part runs that fusion starts from, or one model to fine-tune with a new classifier",
    )
    parser.add_argument("--split", type=arguments.parse_count, help="the split of CUHK03 or VIPeR (default: 1)")
    parser.add_argument(
        "--snapshot-every",
        metavar="N",
        type=arguments.parse_count,
        help="iterations between the snapshots that are kept, which are also those scored on held-out identities"
        " (default: a tenth of the run, at most 5000)",
    )
    arguments.add_engine_options(parser)
    _add_recipe_options(parser)


def _split_references(values: list[str]) -> tuple[str, ...]:
    """Accept Caffe's form "body,part", unless a path with that name exists."""
    references = []
    for value in values:
        references += [value] if Path(value).exists() else value.split(",")
    return tuple(references)


def run_command(args: argparse.Namespace) -> None:
    from mscan.tools.training.job import TrainJob

    TrainJob(
        model=args.model,
        store_path=args.data,
        output_path=args.out,
        engine=arguments.create_engine(args),
        preset=args.recipe,
        overrides=arguments.get_recipe_overrides(args),
        weights=_split_references(args.weights),
        split=args.split,
        snapshot_interval=args.snapshot_every,
    ).run()
