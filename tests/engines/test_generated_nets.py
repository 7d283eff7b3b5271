"""Seeded small nets with varied geometry, on real Caffe, the PyTorch engine and ONNX Runtime."""

from dataclasses import dataclass

import numpy as np
import onnxruntime
import pytest
import torch

from mscan.data_prep.errors import MscanError
from mscan.layers.preprocessing import preprocess_pixels
from mscan.prototxt import nets
from mscan.prototxt.recipe import Recipe, StoreInfo
from mscan.prototxt.schema import TEST, NetParameter
from mscan.prototxt.text import render_prototxt
from mscan.tools.engines.onnx.builder import OnnxBuilder
from mscan.tools.engines.onnx.writer import add_layer, build_onnx_model
from mscan.tools.engines.pytorch.interpreter import Interpreter
from mscan.tools.engines.pytorch.module import NetModule
from mscan.tools.engines.pytorch.operations import Operations
from mscan.tools.nets import caffe_files, layer_types
from mscan.tools.nets.graph import build_graph
from tests.support import compute_relative_error, run_in_pycaffe

NET_COUNT = 24
ACTIVATIONS = [
    ("ReLU", {"relu_param": {"negative_slope": 0.2}}),
    ("PReLU", {}),
    ("PReLU", {"prelu_param": {"channel_shared": True}}),
    ("Sigmoid", {}),
]
ELTWISE_PARAMETERS = [{}, {"coeff": [1, -0.5, 2]}, {"operation": "PROD"}, {"operation": "MAX"}]
PIXELS = np.random.RandomState(0).randint(0, 256, (2, 3, 37, 26), np.uint8)


def draw_window(rng):
    window = {}
    for axis in "hw":
        kernel_size = rng.randint(2, 5)
        window[f"kernel_{axis}"] = kernel_size
        window[f"stride_{axis}"] = rng.randint(1, 3)
        window[f"pad_{axis}"] = rng.randint(kernel_size // 2 + 1)
    return window


def generate_net(seed):
    rng = np.random.RandomState(seed)
    net = NetParameter(name="generated")

    def add(layer_type, *bottoms, **fields):
        name = f"layer{len(net.layer)}"
        net.layer.add(name=name, type=layer_type, bottom=bottoms, top=[name], **fields)
        return name

    def draw_flag():
        return bool(rng.randint(2))

    net.layer.add(name="data", type="Input", top=["data"], input_param={"shape": [{"dim": PIXELS.shape}]})
    blob = add("Convolution", "data", convolution_param={"num_output": 8, "bias_term": draw_flag(), **draw_window(rng)})
    blob = add("Scale", add("BatchNorm", blob), scale_param={"bias_term": draw_flag()})
    blob = add("Pooling", add("ReLU", blob), pooling_param={"pool": rng.randint(2), **draw_window(rng)})
    dilation = rng.randint(1, 4)
    grouped = {
        "num_output": 8,
        "kernel_size": [3],
        "pad": [dilation],
        "dilation": [dilation],
        "group": 2 ** rng.randint(4),
    }
    branch = add("Convolution", blob, convolution_param=grouped)
    activation_type, fields = ACTIVATIONS[seed % len(ACTIVATIONS)]
    bottoms = blob, add(activation_type, branch, **fields), add("TanH", branch)
    blob = add("Eltwise", *bottoms, eltwise_param=ELTWISE_PARAMETERS[rng.randint(len(ELTWISE_PARAMETERS))])
    if draw_flag():
        blob = add("Pooling", blob, pooling_param={"pool": rng.randint(2), "global_pooling": True})
    blob = add("InnerProduct", add("Dropout", blob), inner_product_param={"num_output": 5, "bias_term": draw_flag()})
    net.layer.add(name="output", type="BatchNorm", bottom=[blob], top=["feature"])
    return net


def generate_weights(graph, seed):
    rng = np.random.RandomState(seed)
    weights = {}
    for blob in graph.blobs:
        values = rng.normal(0, 0.3, blob.shape) if blob.is_learned else rng.uniform(0.5, 2, blob.shape)
        weights.setdefault(blob.layer_name, []).append(values.astype(np.float32))
    return weights


@pytest.fixture(scope="module")
def cases(caffe, tmp_path_factory):
    """(graph, weights, Caffe's features and the gradients of their sum of squares) of each net."""
    directory = tmp_path_factory.mktemp("generated")
    models = []
    for seed in range(NET_COUNT):
        net = generate_net(seed)
        graph = build_graph(net, TEST)
        weights = generate_weights(graph, seed)
        (directory / f"{seed}.prototxt").write_text("force_backward: true\n" + render_prototxt(net))
        (directory / f"{seed}.caffemodel").write_bytes(caffe_files.encode_weights(net.name, weights))
        models.append((graph, weights, {}))
    code = """
    for seed in range(int(args[1])):
        net = caffe.Net(f"{args[0]}/{seed}.prototxt", caffe.TEST, weights=f"{args[0]}/{seed}.caffemodel")
        feature = outputs[f"{seed} feature"] = net.forward(data=inputs["images"])["feature"].copy()
        net.backward(feature=2 * feature)
        for name, blobs in net.params.items():
            for role, blob in zip(("weight", "bias"), blobs):
                outputs[f"{seed} layers.{name}.{role}"] = blob.diff.copy()
    """
    for key, array in run_in_pycaffe(code, directory, NET_COUNT, images=preprocess_pixels(PIXELS)).items():
        seed, name = key.split()
        models[int(seed)][2][name] = array
    return models


def test_pytorch_features_equal_caffes(cases):
    for graph, weights, expected in cases:
        blobs = {name: [torch.from_numpy(array) for array in arrays] for name, arrays in weights.items()}
        interpreter = Interpreter(graph, blobs, ["feature"], torch.float32)
        (actual,) = interpreter.forward([torch.from_numpy(preprocess_pixels(PIXELS))])
        assert compute_relative_error(actual.numpy(), expected["feature"]) < 1e-5


def test_pytorch_gradients_equal_caffes(cases):
    for graph, weights, expected in cases:
        module = NetModule(graph, weights, ["feature"]).eval()
        module(torch.from_numpy(preprocess_pixels(PIXELS))).square().sum().backward()
        for name, parameter in module.named_parameters():
            assert np.linalg.norm(parameter.grad.numpy() - expected[name]) <= 1e-4 * np.linalg.norm(expected[name]), (
                name
            )


def test_onnx_features_equal_caffes(cases):
    rgb = PIXELS[:, ::-1].transpose(0, 2, 3, 1)
    for graph, weights, expected in cases:
        session = onnxruntime.InferenceSession(build_onnx_model(graph, weights, ["feature"]).SerializeToString())
        (actual,) = session.run(None, {"images": rgb})
        assert compute_relative_error(actual, expected["feature"]) < 1e-5


@dataclass(frozen=True, eq=False)
class UnknownLayer(layer_types.Layer):
    pass


def test_pytorch_rejects_a_layer_class_that_it_lacks():
    with pytest.raises(MscanError, match=r"'first'.*UnknownLayer"):
        Operations([], {}, torch.float32, False).run_layer(UnknownLayer("first", ("x",), ("y",)), [torch.zeros(1)])


@pytest.mark.parametrize("layer_class", [UnknownLayer, layer_types.SoftmaxWithLoss, layer_types.Accuracy])
def test_onnx_rejects_a_layer_class_that_it_lacks(layer_class):
    with pytest.raises(MscanError, match=f"'first': {layer_class.__name__} cannot be exported"):
        add_layer(OnnxBuilder(), layer_class("first", ("x",), ("y",)), [], (1, 1))


def test_tested_nets_cover_every_layer_class():
    """The generated nets run above; the other nets run against Caffe in test_caffe_agreement.py."""
    messages = [generate_net(seed) for seed in range(NET_COUNT)]
    for model in ("fusion", "part-rigid", "plus"):
        messages.append(nets.build_training_net(Recipe.from_model(model), StoreInfo()))
    covered = {type(layer) for message in messages for layer in build_graph(message, TEST).layers}
    classes = {
        value
        for value in vars(layer_types).values()
        if isinstance(value, type) and issubclass(value, layer_types.Layer)
    }
    assert classes - covered == {layer_types.Layer, layer_types.ScalarLayer}
