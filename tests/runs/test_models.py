import shutil

import pytest

from mscan.data_prep.errors import MscanError
from mscan.tools.runs.models import SHIPPED_DIRECTORY, load_model, locate_model, resolve_reference


def test_existing_path_takes_precedence_over_a_shipped_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert resolve_reference("market1501-body") == SHIPPED_DIRECTORY / "market1501-body"
    (tmp_path / "market1501-body").mkdir()
    assert resolve_reference("market1501-body").absolute() == tmp_path / "market1501-body"


def test_unknown_reference_lists_the_shipped_models():
    with pytest.raises(MscanError, match=r"market1501-typo does not exist.*market1501-body"):
        locate_model("market1501-typo")


def test_snapshot_has_the_settings_of_its_run(get_run):
    run = get_run("body")
    assert load_model(run / "snapshots/mscan_iter_2.caffemodel").settings == load_model(run).settings


def test_settings_with_a_wrong_type_are_rejected(tmp_path):
    run = shutil.copytree(SHIPPED_DIRECTORY / "market1501-body", tmp_path / "run")
    settings_path = run / "settings.json"
    settings_path.write_text(settings_path.read_text().replace('"batch_size": 64', '"batch_size": "64"'))
    with pytest.raises(MscanError, match=r"settings\.json is damaged.*batch_size"):
        load_model(run)
