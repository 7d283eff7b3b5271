"""Print the shell settings under which a bare `caffe` and `python` are Caffe's, and can import mscan's layers. Use it
as: eval "$(mscan env)"."""

import argparse
import shlex


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no arguments."""


def run_command(args: argparse.Namespace) -> None:
    from mscan.tools.engines.caffe.discovery import find_caffe

    for name, value in find_caffe().get_variables().items():
        print(f"export {name}={shlex.quote(value)}" if value else f"unset {name}")
