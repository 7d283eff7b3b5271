import json

import numpy as np

from mscan.data_prep.datasets import read_dataset
from mscan.data_prep.images import load_pixels
from mscan.data_prep.specs import DatasetConfig
from mscan.layers.batches import DataLayerConfig
from mscan.layers.preprocessing import preprocess_pixels
from tests.support import run_cli, run_in_pycaffe

# Arguments: pairs of a layer's text and the iteration at which it starts.
READ_FIRST_BATCHES = """
import os
for index, (layer, iteration) in enumerate(zip(args[::2], args[1::2])):
    os.environ["MSCAN_FIRST_ITERATION"] = iteration
    open("net", "w").write('layer { name: "data" top: "data" top: "label" %s }' % layer)
    net = caffe.Net("net", caffe.TRAIN)
    blobs = net.forward()
    outputs[f"data{index}"] = blobs["data"].copy()
    outputs[f"label{index}"] = blobs["label"].copy()
"""


def format_data_layer(store, **options):
    param_str = json.dumps({"store": str(store), "subset": "train", "batch_size": 30, **options})
    layer_class = 'module: "mscan.layers.shuffled_data" layer: "ShuffledData"'
    return f'type: "Python" python_param {{ {layer_class} param_str: {json.dumps(param_str)} }}'


def test_batches_of_lmdb_and_hdf5_equal_the_stock_data_layers(caffe, market, store, tmp_path):
    run_cli("prepare", "market1501", market, "--out", tmp_path / "hdf5", "--format", "hdf5")
    stock_layer = f"""type: "Data" data_param {{ source: "{store}/train_lmdb" backend: LMDB batch_size: 30 }}
        transform_param {{ mean_value: [104, 117, 123] scale: 0.00390625 }}"""
    lmdb_layer, hdf5_layer = format_data_layer(store), format_data_layer(tmp_path / "hdf5")
    outputs = run_in_pycaffe(READ_FIRST_BATCHES, stock_layer, 0, lmdb_layer, 0, hdf5_layer, 0)
    for index in (1, 2):
        np.testing.assert_array_equal(outputs[f"data{index}"], outputs["data0"])
        np.testing.assert_array_equal(outputs[f"label{index}"], outputs["label0"])


def test_training_and_extraction_preprocess_identically(caffe, market, store):
    outputs = run_in_pycaffe(READ_FIRST_BATCHES, format_data_layer(store), 0)
    dataset = read_dataset(market, DatasetConfig("market1501"))
    train = dataset.subsets["train"]
    images = preprocess_pixels(load_pixels(dataset.source, train.names, (160, 64)))
    labels = {image.tobytes(): pid - 1 for image, pid in zip(images, train.pids, strict=True)}
    assert [labels[image.tobytes()] for image in outputs["data0"]] == outputs["label0"].tolist()


def test_each_epoch_in_caffe_has_a_new_order_and_mirrors(caffe, store):
    ordered_layer, shuffled_layer = format_data_layer(store), format_data_layer(store, seed=1)
    outputs = run_in_pycaffe(READ_FIRST_BATCHES, ordered_layer, 0, shuffled_layer, 0, shuffled_layer, 1)
    origins = {}
    for index, image in enumerate(outputs["data0"]):
        origins[image.tobytes()] = index, False
        origins[image[:, :, ::-1].tobytes()] = index, True
    orders = []
    for epoch in (1, 2):
        order, mirror_flags = zip(*(origins[image.tobytes()] for image in outputs[f"data{epoch}"]), strict=True)
        assert sorted(order) == list(range(30))
        assert set(mirror_flags) == {False, True}
        np.testing.assert_array_equal(outputs[f"label{epoch}"], outputs["label0"][list(order)])
        orders.append(order)
    assert orders[0] != orders[1]


def test_batches_span_epochs_and_skip_no_image():
    config = DataLayerConfig("", "train", 7, seed=3)
    indices = np.concatenate([config.plan_batch(iteration, 10)[0] for iteration in range(10)])
    assert (np.sort(indices.reshape(7, 10)) == np.arange(10)).all()
