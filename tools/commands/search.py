"""Rank a gallery of person crops by their similarity to each query image. Distances are Euclidean, between
L2-normalised features, from 0 to 2."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from mscan.tools.commands import arguments
from mscan.tools.progress import logger
from mscan.tools.search import DEFAULT_DIRECTORY_MODEL
from mscan.tools.tables import escape_unprintable, format_table

if TYPE_CHECKING:
    from mscan.tools.search.gallery import SearchResult


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("queries", metavar="QUERY", type=Path, nargs="+", help="an image, or a directory of images")
    parser.add_argument(
        "gallery", metavar="GALLERY", type=Path, help="a directory or zip of images, or a features file"
    )
    parser.add_argument(
        "--model",
        metavar="MODEL_DIR",
        help=f"(default: the one that made the features file, or {DEFAULT_DIRECTORY_MODEL} for images)",
    )
    parser.add_argument(
        "--top", metavar="N", type=arguments.parse_count, default=10, help="matches for each query (default: 10)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument("--html", metavar="PAGE", type=Path, help="also write a page that shows the matches")
    arguments.add_overwrite_option(parser)
    arguments.add_engine_options(parser)


def _print_json(result: SearchResult) -> None:
    entries = []
    for query_path, matches in zip(result.query_paths, result.matches, strict=True):
        match_entries = [
            {"rank": rank, "image": result.origin.format_path(match.name), "distance": match.distance}
            for rank, match in enumerate(matches, 1)
        ]
        entries.append({"query": str(query_path), "matches": match_entries})
    print(json.dumps(entries))


def _print_tables(result: SearchResult) -> None:
    for query_path, matches in zip(result.query_paths, result.matches, strict=True):
        rows = [
            [str(rank), f"{match.distance:.4f}", result.origin.format_path(match.name)]
            for rank, match in enumerate(matches, 1)
        ]
        table = format_table(["rank", "distance", "image"], rows, text_columns=(2,))
        print(f"{escape_unprintable(str(query_path))}\n{table}\n")


def run_command(args: argparse.Namespace) -> None:
    from mscan.data_prep.files import create_output
    from mscan.tools.engines.memory import retain_freed_memory
    from mscan.tools.search.gallery import list_query_images, search_gallery

    retain_freed_memory()
    query_paths, engine = list_query_images(args.queries), arguments.create_engine(args)
    if args.html:
        from mscan.tools.pages.matches import render_matches

        with create_output(args.html, args.overwrite, [*query_paths, args.gallery]) as temporary_path:
            result = search_gallery(query_paths, args.gallery, args.model, engine, args.top)
            temporary_path.write_bytes(render_matches(result))
        logger.info("Wrote %s.", args.html)
    else:
        result = search_gallery(query_paths, args.gallery, args.model, engine, args.top)
    if args.json:
        _print_json(result)
    else:
        _print_tables(result)
