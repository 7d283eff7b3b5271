import os
import stat
import subprocess
import sys

import pytest

from mscan.data_prep.errors import MscanError
from mscan.data_prep.files import create_output
from mscan.data_prep.json_files import read_json, write_json


@pytest.fixture
def existing_path(tmp_path):
    path = tmp_path / "output"
    path.write_text("old")
    return path


def test_output_appears_only_after_the_block(tmp_path):
    path = tmp_path / "new" / ("x" * 255)
    with create_output(path) as temporary_path:
        temporary_path.write_text("new")
        assert not path.exists()
    assert path.read_text() == "new"
    assert list(path.parent.iterdir()) == [path]


def test_exception_keeps_the_existing_output(existing_path):
    with pytest.raises(KeyboardInterrupt), create_output(existing_path, overwrite=True) as temporary_path:
        temporary_path.write_text("new")
        raise KeyboardInterrupt
    assert existing_path.read_text() == "old"
    assert list(existing_path.parent.iterdir()) == [existing_path]


def test_overwrite_keeps_the_mode(existing_path):
    existing_path.chmod(0o600)
    with create_output(existing_path, overwrite=True) as temporary_path:
        temporary_path.write_text("new")
    assert (existing_path.read_text(), stat.S_IMODE(existing_path.stat().st_mode)) == ("new", 0o600)


def test_directory_is_rejected(tmp_path):
    with pytest.raises(MscanError, match="is a directory"), create_output(tmp_path, overwrite=True):
        pytest.fail("the block must not run")


def test_link_to_an_input_is_rejected(existing_path):
    link = existing_path.with_name("link")
    link.symlink_to(existing_path)
    with pytest.raises(MscanError, match="would replace the input"), create_output(link, True, [existing_path]):
        pytest.fail("the block must not run")


def test_file_created_during_the_block_is_kept(tmp_path):
    path = tmp_path / "output"
    with pytest.raises(MscanError, match="exists already"), create_output(path) as temporary_path:
        temporary_path.write_text("new")
        path.write_text("concurrent")
    assert path.read_text() == "concurrent"


def test_second_writer_is_rejected(tmp_path):
    path = tmp_path / "output"
    with create_output(path) as temporary_path:
        temporary_path.write_text("first")
        with pytest.raises(MscanError, match="being written by another process"), create_output(path):
            pytest.fail("the block must not run")
    assert path.read_text() == "first"


def test_temporary_files_of_a_killed_writer_are_removed(tmp_path):
    code = (
        "import os, pathlib; from mscan.data_prep.files import create_output\n"
        "with create_output(pathlib.Path('output')): os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert os.listdir(tmp_path)
    with create_output(tmp_path / "output") as temporary_path:
        temporary_path.touch()
    assert os.listdir(tmp_path) == ["output"]


def test_json_keeps_names_that_are_not_utf8(tmp_path):
    content = {"name": os.fsdecode(b"caf\xe9")}
    write_json(tmp_path / "a.json", content)
    assert read_json(tmp_path / "a.json", dict[str, str]) == content


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format_version": 1, "name": 1}'])
def test_invalid_json_is_rejected(tmp_path, text):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(MscanError, match=r"a\.json is damaged"):
        read_json(tmp_path / "a.json", dict[str, str])
