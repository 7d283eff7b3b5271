"""Write one self-contained HTML page. A run gives its training curves. A features file gives those of its run, CMC
curves with the paper's points, the learned parts beside the rigid ones, and ranked lists for good and bad queries.
With --figure, write one figure as a PDF, PNG or SVG file instead."""

import argparse
from pathlib import Path

from mscan.data_prep.errors import MscanError
from mscan.tools.commands import arguments
from mscan.tools.progress import logger

_FIGURE_SUFFIXES = (".pdf", ".png", ".svg")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        metavar="RUN|FEATURES.h5",
        nargs="+",
        help="runs, training logs, shipped models' names or features files; images come from the first features file",
    )
    parser.add_argument("--out", metavar="FILE", type=Path, help="(default: report.html, cmc.pdf or parts.pdf)")
    parser.add_argument(
        "--figure",
        choices=("cmc", "parts"),
        help="the CMC curves of the features files, or the rigid and learned parts as in the paper's Figure 4; "
        "the suffix of --out selects the format",
    )
    parser.add_argument(
        "--images",
        metavar="NAME",
        nargs="+",
        default=(),
        help="file names or paths of the images whose parts are shown (default: six from the gallery)",
    )
    parser.add_argument("--source", metavar="PATH", type=Path, help="the dataset, if it has moved since the extraction")
    arguments.add_overwrite_option(parser)


def _check_options(args: argparse.Namespace, output_path: Path) -> None:
    has_figure_suffix = output_path.suffix.lower() in _FIGURE_SUFFIXES
    if args.figure and not has_figure_suffix:
        raise MscanError(f"--out {output_path} must end in one of {', '.join(_FIGURE_SUFFIXES)} for --figure")
    if has_figure_suffix and not args.figure:
        raise MscanError(f"--out {output_path} would contain HTML; name an .html file, or pass --figure cmc or parts")
    if args.figure == "cmc" and args.images:
        raise MscanError("--images selects the images of --figure parts or of the page; --figure cmc shows none")
    if args.figure == "parts" and len(args.inputs) > 1:
        raise MscanError(f"--figure parts takes one features file; found {len(args.inputs)} inputs")
    if args.source and not args.source.exists():
        raise MscanError(f"--source {args.source} does not exist")


def _render_figure(args: argparse.Namespace, image_format: str) -> bytes:
    from mscan.tools.pages.charts import encode_figure
    from mscan.tools.pages.cmc import draw_cmc_figure
    from mscan.tools.pages.parts import draw_parts_figure
    from mscan.tools.runs.models import resolve_reference

    paths = [resolve_reference(name) for name in args.inputs]
    figure = draw_cmc_figure(paths) if args.figure == "cmc" else draw_parts_figure(paths[0], args.source, args.images)
    return encode_figure(figure, image_format)


def run_command(args: argparse.Namespace) -> None:
    from mscan.data_prep import files
    from mscan.tools.pages.report import render_report

    output_path = args.out or Path(f"{args.figure}.pdf" if args.figure else "report.html")
    _check_options(args, output_path)
    with files.create_output(output_path, args.overwrite, [Path(name) for name in args.inputs]) as temporary_path:
        if args.figure:
            content = _render_figure(args, output_path.suffix.lower().removeprefix("."))
        else:
            content = render_report(args.inputs, args.source, args.images)
        temporary_path.write_bytes(content)
    logger.info("Wrote %s.", output_path)
