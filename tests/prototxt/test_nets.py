import shlex
import subprocess

import numpy as np
import pytest
from google.protobuf import descriptor_pb2, text_format

from mscan.prototxt import nets, schema
from mscan.prototxt.__main__ import render_checked_in_files
from mscan.prototxt.recipe import ARCHITECTURES, Recipe, StoreInfo
from mscan.prototxt.text import render_prototxt
from mscan.tools.nets import caffe_files
from mscan.tools.nets.graph import build_graph, load_graph
from tests.support import MSCAN_COMMAND, REPOSITORY_ROOT, run_cli, run_in_pycaffe

NET_DIRECTORY = REPOSITORY_ROOT / "prototxt/market1501"


def test_checked_in_files_are_the_generators_output():
    assert {path: path.read_text() for path in NET_DIRECTORY.glob("*/*")} == render_checked_in_files()


@pytest.fixture(scope="module")
def shapes(caffe):
    code = """
    for model in args[1:]:
        net = caffe.Net(f"{args[0]}/{model}/deploy.prototxt", caffe.TEST)
        outputs.update({f"{model} {name}": blob.data.shape[1:] for name, blob in net.blobs.items()})
        outputs.update({f"{model} weights {name}": blobs[0].data.shape for name, blobs in net.params.items()})
    """
    return {name: tuple(shape) for name, shape in run_in_pycaffe(code, NET_DIRECTORY, *ARCHITECTURES).items()}


@pytest.mark.parametrize("trunk", ["body body", "part loc", "fusion body", "fusion loc"])
def test_blob_shapes_in_caffe_are_table_1(shapes, trunk):
    actual = [shapes[f"{trunk}/{layer}{index}"] for index in range(5) for layer in ("conv", "pool")]
    assert actual[:5] == [(32, 160, 64), (32, 80, 32), (96, 80, 32), (96, 40, 16), (96, 40, 16)]
    assert actual[5:] == [(96, 20, 8), (96, 20, 8), (96, 10, 4), (96, 10, 4), (96, 5, 2)]


def test_features_parts_and_ablations_have_the_papers_sizes(shapes):
    paper_models = [model for model, architecture in ARCHITECTURES.items() if architecture.is_from_paper]
    assert [shapes[f"{model} feature"] for model in paper_models] == [(128,), (128,), (256,), *[(128,)] * 5]
    assert [shapes[f"mscan-{k} body/pool4"] for k in (1, 2, 4)] == [(32, 5, 2), (64, 5, 2), (128, 5, 2)]
    assert (shapes["body weights body/conv0"], shapes["body weights body/conv2_d3"]) == ((32, 3, 5, 5), (32, 96, 3, 3))
    for index in (1, 2, 3):
        assert shapes[f"part crop{index}"] == shapes[f"part-rigid crop{index}"] == (3, 96, 64)
        assert (shapes[f"part theta{index}"], shapes[f"part fc_part{index}"]) == ((4,), (64,))


def test_rigid_parts_are_the_stripes_from_rows_0_32_and_64(caffe):
    code = """
    net = caffe.Net(args[0], caffe.TEST)
    net.blobs["data"].data[...] = np.arange(160)[:, None]
    net.forward()
    outputs["rows"] = [net.blobs[f"crop{index}"].data[0, 0, :, 0] for index in (1, 2, 3)]
    """
    rows = run_in_pycaffe(code, NET_DIRECTORY / "part-rigid/deploy.prototxt")["rows"]
    assert rows.tolist() == [list(range(top, top + 96)) for top in (0, 32, 64)]


@pytest.mark.parametrize("model, rate", [("body", 0.01), ("part", 0.01), ("fusion", 0.001)])
def test_solvers_are_the_papers_with_the_authors_rate_for_fusion(model, rate):
    solver = caffe_files.read_prototxt(NET_DIRECTORY / model / "solver.prototxt", schema.SolverParameter)
    actual = solver.base_lr, solver.gamma, solver.stepsize, solver.max_iter, solver.momentum, solver.weight_decay
    assert actual == pytest.approx((rate, 0.1, 10_000, 50_000, 0.9, 0.005))


def test_layer_rates_and_loss_weights_are_the_papers():
    graph = load_graph(NET_DIRECTORY / "fusion/train_val.prototxt", schema.TRAIN)
    assert sorted(graph.loss_weights.values()) == pytest.approx([0.1] * 9 + [1])
    for blob in (blob for blob in graph.blobs if blob.is_learned):
        lr_mult = 0.01 if blob.layer_name.startswith(("loc/", "fc_loc", "fc_theta", "theta")) else 1
        assert (blob.lr_mult, blob.decay_mult) == pytest.approx(
            (2 * lr_mult, 0) if len(blob.shape) == 1 else (lr_mult, 1)
        )
    assert list(load_graph(NET_DIRECTORY / "part-noloc/train_val.prototxt", schema.TRAIN).loss_weights) == ["loss_cls"]


def test_a_hostile_path_stays_a_string():
    store = "a \"b\" }\n\\ layer { name: 'é', "
    parsed = text_format.Parse(
        render_prototxt(nets.build_training_net(Recipe("body"), StoreInfo(store))), schema.NetParameter()
    )
    assert build_graph(parsed, schema.TRAIN).data_config.store == store


def test_descriptor_is_that_of_the_installed_caffe(caffe):
    code = "outputs['proto'] = np.frombuffer(caffe.proto.caffe_pb2.DESCRIPTOR.serialized_pb, np.uint8)"
    expected = descriptor_pb2.FileDescriptorProto.FromString(run_in_pycaffe(code)["proto"].tobytes())
    assert descriptor_pb2.FileDescriptorSet.FromString(schema.DESCRIPTOR_PATH.read_bytes()).file[0] == expected


def test_plus_deploys_with_stock_layers_only():
    assert "Python" not in {layer.type for layer in nets.build_deploy_net(Recipe.from_model("plus")).layer}


def test_checked_in_files_run_under_a_bare_caffe_train(caffe, store, market, tmp_path):
    """Only max_iter and batch_size are reduced. Fusion takes ``-weights body,part``, or the output of fuse."""
    (tmp_path / "data").mkdir()
    (tmp_path / "data/market1501").symlink_to(store)
    script = run_cli("env") + "set -e\n"
    for model in ("body", "part", "fusion"):
        directory = tmp_path / "prototxt/market1501" / model
        directory.mkdir(parents=True)
        for name, old, new in (
            ("solver", "max_iter: 50000", "max_iter: 1"),
            ("train_val", 'size\\": 64', 'size\\": 2'),
        ):
            text = (NET_DIRECTORY / model / f"{name}.prototxt").read_text()
            assert old in text
            (directory / f"{name}.prototxt").write_text(text.replace(old, new))
        start = "-weights data/body_iter_1.caffemodel,data/part_iter_1.caffemodel" * (model == "fusion")
        script += f"caffe train -solver prototxt/market1501/{model}/solver.prototxt {start}\n"
    script += f"""
        mv data/fusion_iter_1.caffemodel data/unfused.caffemodel
        {shlex.join(MSCAN_COMMAND)} fuse data/body_iter_1.caffemodel data/part_iter_1.caffemodel --out start
        caffe train -solver prototxt/market1501/fusion/solver.prototxt -weights start
    """
    result = subprocess.run(["sh", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    names = "body_iter_1", "part_iter_1", "unfused", "fusion_iter_1"
    body, part, unfused, fusion = (caffe_files.read_weights(tmp_path / f"data/{name}.caffemodel") for name in names)
    for layer, source in (("body/conv3_d2", body), ("part2/conv3_d2", part)):
        for result in (unfused, fusion):
            assert np.corrcoef(result[layer][0].ravel(), source[layer][0].ravel())[0, 1] > 0.95
    concatenated = np.c_[body["classifier_body"][0], part["classifier_part"][0]]
    assert np.corrcoef(fusion["classifier_fusion"][0].ravel(), concatenated.ravel())[0, 1] > 0.95
    run_cli("extract", tmp_path / "data/part_iter_1.caffemodel", market / "query", "--out", tmp_path / "f.h5")
    assert (tmp_path / "f.h5").is_file()
