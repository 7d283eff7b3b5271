"""Helpers for the tests of training."""

import json
import sys
import textwrap

from mscan.tools.training.driver import EngineCommand

LONG_RUN_ARGUMENTS = ["--iterations", 40, "--batch-size", 4, "--rate", 0.001, "--step", 30, "--snapshot-every", 5]


def read_settings_json(run_path):
    return json.loads((run_path / "settings.json").read_text())


def write_settings_json(run_path, content):
    (run_path / "settings.json").write_text(json.dumps(content))


def delete_snapshots_after(run_path, iteration):
    """Make a finished run look as if it had been killed after its snapshot at ``iteration``."""
    (run_path / "model.caffemodel").unlink()
    for path in (run_path / "snapshots").iterdir():
        if int(path.stem.rpartition("_")[2]) > iteration:
            path.unlink()


def create_fake_engine(script):
    return EngineCommand([sys.executable, "-u", "-c", textwrap.dedent(script)], {})
