"""``tools/extract.py``, run by Caffe's interpreter with nothing of mscan on its path."""

import os
import shutil
import subprocess

import numpy as np
import pytest

from mscan.tools.evaluation.features_file import FeaturesFile, read_attributes
from tests import layouts
from tests.support import REPOSITORY_ROOT, compute_relative_error, evaluate_features, read_hdf5_dataset, run_cli

FIXTURES = REPOSITORY_ROOT / "tests/fixtures"
BODY_DIRECTORY = REPOSITORY_ROOT / "models/market1501-body"


@pytest.fixture
def run_script(caffe, tmp_path):
    """A function that runs the script in ``tmp_path`` with ``--out script.h5``."""
    if not caffe.is_managed:
        pytest.skip("a user's build may need its own environment")
    environment = {name: value for name, value in os.environ.items() if name.startswith("OPENBLAS")}

    def run_with_arguments(*argv):
        command = [caffe.python, REPOSITORY_ROOT / "tools/extract.py", *argv, "--out", "script.h5"]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run_with_arguments


@pytest.fixture
def images(tmp_path):
    """PNG files, which every decoder reads identically."""
    return layouts.write_identity_directories(tmp_path / "images", names=["Chloé"], image_count=2)


def test_plain_images_get_the_features_of_mscan_extract(run_script, images, tmp_path):
    assert run_script("market1501-part", images).returncode == 0
    run_cli("extract", "market1501-part", images, "--out", tmp_path / "mscan.h5")
    with FeaturesFile(tmp_path / "script.h5") as actual, FeaturesFile(tmp_path / "mscan.h5") as expected:
        assert actual.read_names("gallery") == expected.read_names("gallery")
        for name in ("gallery/features", "gallery/thetas"):
            assert compute_relative_error(actual.read_array(name), expected.read_array(name)) < 1e-5
        for name in ("protocol", "source", "architecture", "model_sha256"):
            assert getattr(actual.attributes, name) == getattr(expected.attributes, name)


def test_market_layout_gets_the_labels_of_mscan_extract(run_script, tmp_path):
    market = shutil.copytree(FIXTURES / "market", tmp_path / "market")
    shutil.copy(min(market.glob("bounding_box_train/*")), market / "gt_bbox")
    assert run_script(BODY_DIRECTORY, market).returncode == 0
    paths = tmp_path / "script.h5", FIXTURES / "features.h5"
    for group in ("query", "gallery", "multi_query"):
        for name in ("names", "pids", "cameras"):
            assert np.array_equal(*(read_hdf5_dataset(path, f"{group}/{name}") for path in paths))
    assert evaluate_features(paths[0]).keys() >= {"single_query", "multi_query"}


def test_bare_weights_take_the_deploy_option(run_script, images, tmp_path):
    weights_path = shutil.copy(BODY_DIRECTORY / "model.caffemodel", tmp_path / "body_iter_1.caffemodel")
    assert "pass the deploy net with --deploy" in run_script(weights_path, images).stderr
    assert run_script(weights_path, images, "--deploy", BODY_DIRECTORY / "deploy.prototxt").returncode == 0
    assert read_attributes(tmp_path / "script.h5").locate_model().weights_path == weights_path


def test_deploy_net_must_agree_with_the_trained_layers(run_script, get_run, images, tmp_path):
    run = get_run("part")
    edited_path = tmp_path / "average.prototxt"
    edited_path.write_text((run / "deploy.prototxt").read_text().replace("pool: MAX", "pool: AVE"))
    result = run_script(run, images, "--deploy", edited_path)
    assert result.returncode == 1
    assert "layer 'loc/pool0' differs" in result.stderr.splitlines()[-1]
    checked_in_path = REPOSITORY_ROOT / "prototxt/market1501/part/deploy.prototxt"
    assert run_script(run, images, "--deploy", checked_in_path).returncode == 0


def test_weights_of_another_net_are_rejected(run_script, images):
    result = run_script(BODY_DIRECTORY, images, "--deploy", REPOSITORY_ROOT / "models/market1501-part/deploy.prototxt")
    assert result.returncode == 1
    assert "has no weights for layer" in result.stderr


@pytest.mark.parametrize(
    ("name", "byte_count", "message"),
    [
        ("z.jpg", 10, "z.jpg cannot be decoded"),
        ("z.jpg", 1200, "z.jpg is truncated"),
        (os.fsdecode(b"z\xe9.jpg"), None, ".jpg is not a UTF-8 path"),
    ],
    ids=["corrupt", "truncated", "latin-1 name"],
)
def test_bad_image_is_named_and_leaves_no_output(run_script, images, tmp_path, name, byte_count, message):
    (images / name).write_bytes(min(FIXTURES.glob("market/query/*")).read_bytes()[:byte_count])
    result = run_script(BODY_DIRECTORY, images)
    assert result.returncode == 1
    assert message in result.stderr.splitlines()[-1]
    assert list(tmp_path.iterdir()) == [images]


def test_existing_output_is_kept(run_script, images, tmp_path):
    (tmp_path / "script.h5").write_text("existing")
    assert "--overwrite" in run_script(BODY_DIRECTORY, images).stderr
    assert (tmp_path / "script.h5").read_text() == "existing"
