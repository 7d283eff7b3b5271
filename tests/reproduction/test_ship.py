import json
import shutil

import h5py
import pytest

from mscan.data_prep.errors import MscanError
from mscan.tools.reproduction.ship import compact_log, render_loss_curves, ship_features
from mscan.tools.runs import models
from mscan.tools.runs.log import read_log
from tests.support import REPOSITORY_ROOT, evaluate_features, run_cli


def copy_with_attributes(source_path, target_path, **attributes):
    shutil.copyfile(source_path, target_path)
    with h5py.File(target_path, "r+") as file:
        file.attrs.update(attributes)
    return target_path


@pytest.mark.parametrize("name", models.list_shipped_models())
def test_shipped_model_is_the_one_that_was_scored(name):
    published = json.loads((models.SHIPPED_DIRECTORY / name / "scores.json").read_text())
    assert published["model_sha256"] == models.load_model(name).sha256 and not published["notes"]


@pytest.mark.parametrize("model", ["body", "part", "fusion"])
def test_readme_has_the_published_scores_of_table_2(model):
    published = json.loads((models.SHIPPED_DIRECTORY / f"market1501-{model}/scores.json").read_text())
    readme = (REPOSITORY_ROOT / "README.md").read_text()
    for query_mode in ("single_query", "multi_query"):
        assert f"{published[query_mode]['rank1']:.2f} / {published[query_mode]['mAP']:.2f}" in readme


def test_shipped_directory_has_the_weights_and_scores_of_the_run(ship_models, shipped_directory, market_output):
    [directory] = ship_models("part-noloc")
    assert directory == shipped_directory / "market1501-part-noloc"
    expected_weights = (market_output / "runs/market1501-part-noloc/model.caffemodel").read_bytes()
    assert (directory / "model.caffemodel").read_bytes() == expected_weights
    published = json.loads((directory / "scores.json").read_text())
    expected_scores = evaluate_features(market_output / "features/market1501-part-noloc.caffe.h5")
    assert published["multi_query"]["mAP"] == expected_scores["multi_query"]["mAP"]
    assert len(published["mean_gallery_thetas"]) == 3
    assert list(read_log(directory / "train.log").loss) == [0, 1]


def test_compact_log_has_the_mean_loss_of_each_hundred_iterations(tmp_path):
    losses = {0: 9, 50: 4, 100: 2, 150: 1, 170: 2}
    log_path = tmp_path / "train.log"
    log_path.write_text("".join(f"Iteration {iteration}, loss = {loss}\n" for iteration, loss in losses.items()))
    log_path.write_text(compact_log(read_log(log_path)))
    assert read_log(log_path).loss == {0: 9, 100: 3, 170: 1.5}


def test_shipped_weights_are_never_replaced(ship_models, market_output):
    [directory] = ship_models("body")
    expected_weights = (directory / "model.caffemodel").read_bytes()
    with pytest.raises(MscanError, match="exists with other weights"):
        ship_features(market_output / "features/market1501-mscan-1.caffe.h5", "market1501-body")
    assert (directory / "model.caffemodel").read_bytes() == expected_weights


def test_shipping_again_keeps_the_viper_scores(ship_models, viper, tmp_path):
    [directory] = ship_models("mscan-1")
    run_cli("extract", "market1501-mscan-1", viper, "--out", tmp_path / "viper.h5")
    ship_features(tmp_path / "viper.h5")
    ship_models("mscan-1")
    published = json.loads((directory / "scores.json").read_text())
    expected = evaluate_features(tmp_path / "viper.h5")["single_query"]["rank1"]
    assert published["viper"]["single_query"]["rank1"] == expected


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"engine": "torch"}, "engine=torch; expected caffe"),
        ({"model_sha256": "0" * 64}, "is not a finished run with those weights"),
        ({"protocol": "mars"}, "expected market1501"),
        ({"protocol": "viper", "model_sha256": "0" * 64}, "is not from a shipped model"),
        ({"protocol": "viper", "dataset_seed": "2"}, "omit --split and --seed"),
    ],
)
def test_unsuitable_features_are_rejected(ship_models, market_output, tmp_path, attributes, expected):
    ship_models("body")
    path = copy_with_attributes(market_output / "features/market1501-body.caffe.h5", tmp_path / "f.h5", **attributes)
    with pytest.raises(MscanError, match=expected):
        ship_features(path)


def test_loss_curves_name_the_models_of_table_2():
    svg = render_loss_curves().decode()
    assert all(f"market1501-{model}" in svg for model in ("body", "part", "fusion"))
