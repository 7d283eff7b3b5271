"""Mistakes and inputs that a bare ``caffe train`` meets, with the checked-in body net."""

import re
import subprocess

import numpy as np
import pytest
from PIL import Image

from mscan.layers.records import RecordReader
from tests.support import REPOSITORY_ROOT

SOLVER = 'net: "net.prototxt" base_lr: 0.0001 lr_policy: "fixed" max_iter: 1 display: 1 solver_mode: CPU '


def run_caffe_train(caffe, directory, store, solver_fields="snapshot_after_train: false", model="body", old="", new=""):
    text = (REPOSITORY_ROOT / f"prototxt/market1501/{model}/train_val.prototxt").read_text()
    assert old in text
    text = text.replace(old, new).replace('batch_size\\": 64', 'batch_size\\": 2')
    (directory / "net.prototxt").write_text(text.replace("data/market1501", str(store)))
    (directory / "solver.prototxt").write_text(SOLVER + solver_fields)
    command = [caffe.binary, "train", "--solver=solver.prototxt"]
    return subprocess.run(command, cwd=directory, env=caffe.get_environment(), capture_output=True, text=True)


def assert_rejected_before_training(result, expected_pattern):
    assert result.returncode != 0
    assert re.search(f"^ValueError: .*{expected_pattern}", result.stderr, re.MULTILINE)
    assert "Iteration 0" not in result.stderr


def test_more_classes_than_classifier_outputs_is_rejected(caffe, store, tmp_path):
    result = run_caffe_train(caffe, tmp_path, store, old="num_output: 751", new="num_output: 5")
    assert_rejected_before_training(result, "num_output 5, but the store has 6 classes")


def test_hdf5_snapshots_are_rejected(caffe, store, tmp_path):
    result = run_caffe_train(caffe, tmp_path, store, 'snapshot_prefix: "body" snapshot_format: HDF5')
    assert_rejected_before_training(result, "snapshot_format")


@pytest.mark.parametrize("key", ["height", "start", "beta"])
def test_unknown_key_in_param_str_is_rejected(caffe, store, tmp_path, key):
    old = f'\\"{key}\\"'
    result = run_caffe_train(caffe, tmp_path, store, model="part", old=old, new=f'\\"padding\\": 1, {old}')
    assert_rejected_before_training(result, "padding")


@pytest.mark.parametrize("options", [[], ["-encoded", "-encode_type", "png"]])
def test_lmdb_from_convert_imageset_trains(caffe, tmp_path, options):
    images = np.random.RandomState(0).randint(0, 256, (3, 160, 64, 3), np.uint8)
    for index, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    (tmp_path / "labels.txt").write_text("0.png 4\n1.png 0\n2.png 1\n")
    command = [caffe.binary.with_name("convert_imageset"), *options, "./", "labels.txt", "train_lmdb"]
    subprocess.run(command, cwd=tmp_path, env=caffe.get_environment(), check=True)
    pixels, labels = RecordReader(tmp_path, "train").read_records(np.arange(3))
    np.testing.assert_array_equal(pixels, images.transpose(0, 3, 1, 2)[:, ::-1])
    assert labels.tolist() == [4, 0, 1]
    result = run_caffe_train(caffe, tmp_path, tmp_path)
    assert result.returncode == 0, result.stderr[-2000:]
