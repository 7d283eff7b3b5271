"""Convert a dataset's training images into a store for `mscan train` or a bare `caffe train`: resized to 160 x 64,
labelled, and with one image of each identity reserved for validation."""

import argparse
from pathlib import Path

from mscan.data_prep.specs import LABELLED_DATASET_NAMES, DatasetConfig
from mscan.tools.commands import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "dataset",
        metavar="DATASET",
        choices=LABELLED_DATASET_NAMES,
        help=f"{', '.join(LABELLED_DATASET_NAMES)}; cuhk03-np is the 767/700 protocol, and folder is your own images",
    )
    parser.add_argument("source", metavar="SOURCE", type=Path, help="the dataset's directory or zip, or cuhk-03.mat")
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="the store to write")
    parser.add_argument("--format", choices=("lmdb", "hdf5"), default="lmdb", help="(default: lmdb)")
    parser.add_argument(
        "--holdout-identities",
        metavar="N",
        type=arguments.parse_count,
        default=0,
        help="keep N training identities out of training; `mscan train` logs rank-1 and mAP on them (default: none)",
    )
    parser.add_argument(
        "--seed",
        type=arguments.parse_seed,
        default=1,
        help="seed of the validation images, the held-out identities and random splits (default: 1)",
    )
    arguments.add_boxes_option(parser)
    arguments.add_overwrite_option(parser)


def run_command(args: argparse.Namespace) -> None:
    from mscan.tools.training.preparation import PrepareJob

    PrepareJob(
        dataset=DatasetConfig(args.dataset, args.boxes, args.seed),
        source=args.source,
        output_path=args.out,
        store_format=args.format,
        holdout_identity_count=args.holdout_identities,
        overwrite=args.overwrite,
    ).run()
