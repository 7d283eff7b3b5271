"""Compute the features of a dataset's test images, or of any directory of images, with pycaffe or the PyTorch engine.
Repeating an interrupted command resumes it."""

import argparse
from pathlib import Path

from mscan.data_prep.specs import DATASET_SPECS
from mscan.tools.commands import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_argument(parser)
    parser.add_argument("source", metavar="SOURCE", type=Path, help="a dataset as downloaded, or a directory of images")
    parser.add_argument("--out", metavar="FEATURES.h5", type=Path, required=True, help="the features file to write")
    parser.add_argument(
        "--dataset",
        metavar="NAME",
        choices=DATASET_SPECS,
        help=f"{', '.join(DATASET_SPECS)} (default: detected from the layout)",
    )
    parser.add_argument("--with-train", action="store_true", help="include the training images, for XQDA and KISSME")
    parser.add_argument(
        "--pooling", choices=("mean", "max"), default="mean", help="pooling of MARS tracklets (default: mean)"
    )
    arguments.add_boxes_option(parser)
    parser.add_argument(
        "--split", type=arguments.parse_count, help="the split of CUHK03 or VIPeR (default: the run's, or else all)"
    )
    parser.add_argument(
        "--seed", type=arguments.parse_seed, help="seed of random splits (default: the run's, or else 1)"
    )
    parser.add_argument(
        "--batch-size", metavar="N", type=arguments.parse_batch_size, help="images in each call to the engine"
    )
    arguments.add_overwrite_option(parser)
    arguments.add_engine_options(parser)


def run_command(args: argparse.Namespace) -> None:
    from mscan.tools.engines.memory import retain_freed_memory
    from mscan.tools.extraction.job import ExtractJob

    retain_freed_memory()
    ExtractJob(
        model=args.model,
        source=args.source,
        output_path=args.out,
        engine=arguments.create_engine(args),
        dataset_name=args.dataset,
        variant=args.boxes,
        seed=args.seed,
        split=args.split,
        with_train=args.with_train,
        pooling=args.pooling,
        batch_size=args.batch_size,
        overwrite=args.overwrite,
    ).run()
