"""Recompute tables of the paper from the shipped weights, without training, and test the paper's claims about the
models that were scored. The exit status is non-zero if a score is more than 0.1 from the one published with the
weights; a claim that does not hold is not an error."""

import argparse
import tempfile
from contextlib import nullcontext
from pathlib import Path

from mscan.data_prep.errors import MscanError
from mscan.tools.commands import arguments

# In percentage points. Rounding on another processor can swap near ties, and one query is 0.03 of rank-1.
TOLERANCE = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "market", metavar="MARKET_DIR", type=Path, nargs="?", help="Market-1501, as a directory or a zip"
    )
    parser.add_argument(
        "--table",
        metavar="N",
        type=int,
        nargs="+",
        action="extend",
        choices=(2, 7, 8, 9, 10),
        default=[],
        help="2, 7, 8, 9, or 10 with --viper (default: 2, or the tables of --model)",
    )
    parser.add_argument(
        "--model",
        metavar="NAME",
        nargs="+",
        action="extend",
        default=[],
        help="only these models on Market-1501: body, part, fusion, mscan-1, mscan-2, mscan-4, part-rigid, "
        "part-noloc, or plus, which is not the paper's (default: every model of --table)",
    )
    parser.add_argument("--viper", metavar="PATH", type=Path, help="VIPeR, for Table 10's Market-1501 row")
    parser.add_argument(
        "--out",
        metavar="DIR",
        type=Path,
        help="keep the features here, so that a repeat resumes, and write each table as Markdown, JSON, CSV and LaTeX",
    )
    arguments.add_engine_options(parser)


def run_command(args: argparse.Namespace) -> None:
    from mscan.tools.engines.memory import retain_freed_memory
    from mscan.tools.reproduction.claims import format_claims
    from mscan.tools.reproduction.output_directory import OutputDirectory
    from mscan.tools.reproduction.rendering import format_comparison
    from mscan.tools.reproduction.row_selection import select_rows
    from mscan.tools.reproduction.verification import verify_rows

    engine = arguments.create_engine(args)
    paths_by_dataset = {"market1501": args.market, "viper": args.viper}
    sources = {name: path for name, path in paths_by_dataset.items() if path}
    rows_by_table = select_rows(args.table, args.model, sources)
    retain_freed_memory()
    with nullcontext(args.out) if args.out else tempfile.TemporaryDirectory(prefix="mscan-") as output_path:
        result = verify_rows(rows_by_table, sources, engine, OutputDirectory(Path(output_path)), TOLERANCE)

    for comparison in result.comparisons:
        print(format_comparison(comparison))
    if not result.mismatches:
        print(f"Verified: {', '.join(result.verified_names)} within {TOLERANCE} of the published scores.")
    if result.claims:
        print(f"\n{format_claims(result.claims)}", end="")
    if result.mismatches:
        raise MscanError(
            f"{len(result.mismatches)} scores are more than {TOLERANCE} from the published ones: {result.mismatches[0]}"
        )
