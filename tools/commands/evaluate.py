"""Score features files by their benchmark's official protocol: CMC and mAP in percent, with a 95% interval or the
standard deviation (SD) over splits. Further files must hold the same queries, and are compared with the first."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from mscan.tools.commands import arguments
from mscan.tools.progress import logger
from mscan.tools.tables import TABLE_FORMATS, escape_unprintable, format_table

if TYPE_CHECKING:
    from mscan.tools.evaluation.summary import FileSummary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", metavar="FEATURES.h5", type=Path, nargs="+", help="from `mscan extract`, or in that format"
    )
    parser.add_argument(
        "--metric",
        choices=("euclidean", "xqda", "kissme"),
        default="euclidean",
        help="xqda and kissme are learned from the file's train group (default: euclidean)",
    )
    parser.add_argument("--rerank", action="store_true", help="k-reciprocal re-ranking, which the paper does not use")
    parser.add_argument(
        "--pooling", choices=("mean", "max"), default="mean", help="pooling of a multiple query (default: mean)"
    )
    parser.add_argument(
        "--seed",
        type=arguments.parse_seed,
        default=1,
        help="seed of the bootstrap, and of a learned metric's training pairs (default: 1)",
    )
    parser.add_argument(
        "--pca-dim", metavar="N", type=arguments.parse_count, help="KISSME's PCA dimension (default: at most 200)"
    )
    parser.add_argument("--per-split", action="store_true", help="add a table row for each split of CUHK03 or VIPeR")
    output_options = parser.add_mutually_exclusive_group()
    output_options.add_argument("--format", choices=TABLE_FORMATS, help="format of the table (default: markdown)")
    output_options.add_argument("--json", action="store_true", help="print the unrounded scores as JSON")


def _summarise_files(args: argparse.Namespace) -> list[tuple[str, FileSummary]]:
    from mscan.tools.evaluation.features_file import FeaturesFile
    from mscan.tools.evaluation.pairing import check_same_queries
    from mscan.tools.evaluation.protocols import EvaluationConfig, evaluate_file
    from mscan.tools.evaluation.summary import describe_unmatched_queries, summarise_file

    config = EvaluationConfig(args.metric, args.rerank, args.pooling, args.seed, args.pca_dim)
    file_summaries, messages, baseline_scores = [], [], None
    with FeaturesFile(args.paths[0]) as baseline_file:
        for path in args.paths:
            with FeaturesFile(path) as file:
                scores_by_mode = evaluate_file(file, config)
                if baseline_scores:
                    check_same_queries(baseline_file, file)
            file_summaries.append((str(path), summarise_file(scores_by_mode, args.seed, baseline_scores)))
            baseline_scores = baseline_scores or scores_by_mode
            prefix = f"{path}: " if len(args.paths) > 1 else ""
            messages += [prefix + sentence for sentence in describe_unmatched_queries(scores_by_mode)]
            if file.attributes.notes:
                messages.append(f"{prefix}Note: {file.attributes.notes}")
    for message in messages:
        logger.info("%s", escape_unprintable(message))
    return file_summaries


def run_command(args: argparse.Namespace) -> None:
    from mscan.tools.evaluation.summary import build_score_table

    file_summaries = _summarise_files(args)
    if not args.json:
        table = build_score_table(file_summaries, args.per_split, repeat_labels=args.format == "csv")
        print(format_table(table.header, table.rows, args.format or "markdown", table.text_columns))
    elif len(file_summaries) == 1:
        print(json.dumps(file_summaries[0][1]))
    else:
        print(json.dumps([{"file": file_name, **summary} for file_name, summary in file_summaries]))
