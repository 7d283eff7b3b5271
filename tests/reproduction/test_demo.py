import re
import shlex

from tests.support import run_cli, run_cli_expecting_error


def test_demo_beats_an_untrained_net_and_is_repeatable(caffe, tmp_path, capsys):
    output = tmp_path / "demo"
    stdout = run_cli("demo", "--out", output)
    map_by_run = {name: float(value) for name, value in re.findall(r"\| (\w+) +\| +[\d.]+ \| +([\d.]+) \|", stdout)}
    assert min(map_by_run[name] for name in ("body", "part", "fusion")) > map_by_run["untrained"] + 20
    assert "scores are synthetic" in stdout and (output / "report.html").is_file()

    # A finished run accepts only a command with its own settings.
    printed_commands = re.findall(r"\$ mscan (train .*)", capsys.readouterr().err)
    assert len(printed_commands) == 4
    for command in printed_commands:
        run_cli(*shlex.split(command))
    assert run_cli("demo", "--out", output) == stdout


def test_demo_rejects_a_directory_with_other_files(tmp_path):
    (tmp_path / "notes.txt").touch()
    assert "not a demo's directory" in run_cli_expecting_error("demo", "--out", tmp_path)
