import subprocess
import sys

import pytest

from mscan.tools.commands.dispatch import COMMANDS
from tests.support import MSCAN_COMMAND, run_cli, run_cli_expecting_error


def test_help_imports_no_heavy_library():
    script = """
import sys
from mscan.tools import cli
from mscan.tools.commands.dispatch import COMMANDS
for argv in [[], *([name] for name in COMMANDS if name != "caffe")]:
    try:
        cli.main([*argv, "--help"])
    except SystemExit as system_exit:
        assert system_exit.code == 0
heavy_modules = {"numpy", "torch", "h5py", "PIL", "google.protobuf", "cv2", "matplotlib", "msgspec", "tqdm"}
assert heavy_modules.isdisjoint(sys.modules)
"""
    stdout = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert stdout.count("usage: mscan") == len(COMMANDS)


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--rate", "nan"), ("--erase", "1.5"), ("--zoom", "1"), ("--feature-norm", "2"), ("--rate-policy", "cosine")],
)
def test_invalid_argument_is_one_line(flag, value, capsys):
    with pytest.raises(SystemExit) as exit_info:
        run_cli("train", "body", "data", "--out", "run", flag, value)
    stderr = capsys.readouterr().err
    assert exit_info.value.code == 2
    assert stderr.count("\n") == 1
    assert f"{flag}: '{value}' is not" in stderr


def test_bf16_on_caffe_is_rejected():
    message = run_cli_expecting_error("train", "body", "data", "--out", "run", "--precision", "bf16")
    assert "needs --engine torch" in message


def test_caffe_command_runs_the_real_binary(caffe):
    result = subprocess.run([*MSCAN_COMMAND, "caffe", "-version"], capture_output=True, text=True, check=True)
    assert "caffe version 1.0" in result.stdout


def test_env_rejects_a_missing_caffe_build(tmp_path, monkeypatch):
    monkeypatch.setenv("MSCAN_CAFFE", str(tmp_path / "missing"))
    assert "MSCAN_CAFFE=" in run_cli_expecting_error("env")
