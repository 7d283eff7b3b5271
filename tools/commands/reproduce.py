"""Run every job that a table of the paper needs (prepare, train, extract, evaluate), and print our scores beside the
paper's. Finished jobs are skipped and interrupted ones resumed, so the command can be repeated at any time. With
several GPUs, one job runs on each."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mscan.data_prep.errors import MscanError
from mscan.prototxt.recipe import ARCHITECTURES
from mscan.tools.commands import arguments
from mscan.tools.engines.choice import ENGINE_NAMES, Engine
from mscan.tools.reproduction.overrides import ALL_MODELS_SCOPE, FINE_TUNING_SCOPE, RecipeOverrides

_PAPER_MODELS = [name for name, architecture in ARCHITECTURES.items() if architecture.is_from_paper]
_DATASET_HELP = {
    "market1501": "for Tables 2 and 7-9; without it, Tables 10 and 11 use the shipped weights",
    "cuhk03": "for Tables 3, 4 and 10",
    "cuhk03-np": "CUHK03 with the 767/700 protocol's files, for Tables 3 and 4 under that protocol",
    "mars": "for Tables 5, 6 and 10",
    "viper": "for Tables 10 and 11",
}


def _create_scoped_parser(parse_value: Callable[[str], Any]) -> Callable[[str], tuple[str, Any]]:
    """Return an argparse ``type`` that parses "VALUE" or "SCOPE=VALUE" into (scope, value)."""

    def parse_scoped_value(text: str) -> tuple[str, Any]:
        scope, _, value_text = text.rpartition("=")
        if scope not in (ALL_MODELS_SCOPE, FINE_TUNING_SCOPE, *_PAPER_MODELS):
            raise argparse.ArgumentTypeError(
                f"{scope!r} is not one of {', '.join(_PAPER_MODELS)} or {FINE_TUNING_SCOPE}"
            )
        return scope, parse_value(value_text)

    return parse_scoped_value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--table", metavar="N", type=int, nargs="+", choices=range(2, 12), required=True, help="2 to 11"
    )
    for name, help_text in _DATASET_HELP.items():
        parser.add_argument(f"--{name}", dest=name, metavar="PATH", type=Path, help=help_text)
    parser.add_argument(
        "--out", metavar="DIR", type=Path, default=Path("runs"), help="the output directory (default: runs)"
    )
    parser.add_argument(
        "--splits", metavar="N", type=arguments.parse_count, help="splits to train on (default: CUHK03 20, VIPeR 3)"
    )
    parser.add_argument(
        "--use-shipped",
        action="store_true",
        help="use a shipped model instead of training it, unless a recipe option differs from its settings",
    )
    parser.add_argument(
        "--retrain",
        metavar="MODEL",
        nargs="+",
        choices=_PAPER_MODELS,
        default=[],
        help="train these models and those that start from them; implies --use-shipped for the others",
    )
    parser.add_argument(
        "--extract-with",
        choices=ENGINE_NAMES,
        help="the engine that extracts the features, in fp32 (default: --engine)",
    )
    parser.add_argument("--cluster", metavar="ADDRESS", help="a Dask scheduler whose workers share this file system")
    parser.add_argument("--dry-run", action="store_true", help="list the steps and their estimated durations, and exit")
    arguments.add_engine_options(parser)
    recipe_group = parser.add_argument_group(
        "recipe",
        "As for `mscan train`. A value applies to all models, or to one: --iterations part=25000. The prefix viper= "
        "selects Table 11's fine-tuning. --seed 1 2 3 trains each model three times, and reports the mean and the "
        "standard deviation.",
    )
    for name, option in arguments.RECIPE_OPTIONS.items():
        value_type = _create_scoped_parser(option.parse)
        flag = arguments.format_flag(name)
        recipe_group.add_argument(flag, metavar="V", type=value_type, nargs="+", action="append", help=option.help)


def _collect_overrides(args: argparse.Namespace) -> RecipeOverrides:
    """Seeds accumulate. For any other option, a later occurrence of the flag overrides an earlier one."""
    overrides = RecipeOverrides()
    for name, occurrences in arguments.get_recipe_overrides(args).items():
        for scoped_values in occurrences:
            for scope, value in scoped_values:
                if name == "seed":
                    overrides.add_seed(scope, value)
                elif dict(scoped_values)[scope] != value:
                    flag = arguments.format_flag(name)
                    raise MscanError(f"{flag} has several values for {scope or 'all models'}; only --seed accepts that")
                else:
                    overrides.set_field(scope, name, value)
    return overrides


def _create_extraction_engine(args: argparse.Namespace) -> Engine:
    """--device applies only to --engine: the other engine may lack GPU support."""
    if args.extract_with in (None, args.engine):
        return Engine(args.engine, args.device)
    return Engine(args.extract_with)


def run_command(args: argparse.Namespace) -> None:
    from mscan.tools.engines.memory import retain_freed_memory
    from mscan.tools.reproduction.execution import Runner
    from mscan.tools.reproduction.gpus import is_gpu_engine
    from mscan.tools.reproduction.output_directory import OutputDirectory
    from mscan.tools.reproduction.plan import PlanConfig
    from mscan.tools.reproduction.rendering import format_comparison
    from mscan.tools.reproduction.reproduce import reproduce_tables

    training_engine = arguments.create_engine(args)
    extraction_engine = _create_extraction_engine(args)
    use_shipped = args.use_shipped or args.retrain
    config = PlanConfig(
        output_directory=OutputDirectory(args.out.absolute()),
        sources={name: getattr(args, name).absolute() for name in _DATASET_HELP if getattr(args, name)},
        training_engine=training_engine,
        extraction_engine=extraction_engine,
        overrides=_collect_overrides(args),
        split_count=args.splits,
        reusable_models=[name for name in _PAPER_MODELS if use_shipped and name not in args.retrain],
        gpu_engines=list(filter(is_gpu_engine, (training_engine, extraction_engine))),
    )
    runner = Runner.from_engine(training_engine, args.cluster)
    retain_freed_memory()
    for comparison in reproduce_tables(args.table, config, runner, args.dry_run):
        print(format_comparison(comparison))
