import copy

import numpy as np
import pytest
import torch

from mscan.prototxt import nets
from mscan.prototxt.recipe import Recipe
from mscan.prototxt.schema import TEST
from mscan.tools.engines.pytorch.module import NetModule
from mscan.tools.nets.caffe_files import read_weights
from mscan.tools.nets.graph import build_graph
from tests.support import REPOSITORY_ROOT

IMAGES = torch.from_numpy(np.random.RandomState(0).uniform(-0.4, 0.5, (2, 3, 160, 64)).astype(np.float32))


@pytest.fixture
def module():
    weights = read_weights(REPOSITORY_ROOT / "models/market1501-part/model.caffemodel")
    return NetModule(build_graph(nets.build_deploy_net(Recipe("part")), TEST), weights, ["feature", "theta1"])


def test_optimiser_step_reaches_every_filter_and_lowers_the_loss(module):
    optimiser = torch.optim.SGD(module.parameters(), 1e-6)
    loss = module(IMAGES).square().mean()
    loss.backward()
    optimiser.step()
    assert all(parameter.grad.any() for name, parameter in module.named_parameters() if name.endswith("weight"))
    assert module(IMAGES).square().mean() < loss


def test_only_training_mode_updates_batch_norm(module):
    key = "layers.loc/conv0_bn.mean_sum"
    initial = module.state_dict()[key].clone()
    module.eval()(IMAGES)
    assert torch.equal(module.state_dict()[key], initial)
    module.train()(IMAGES)
    convolution = module.layers["loc/conv0"]
    batch_mean = torch.conv2d(IMAGES, convolution.weight, convolution.bias, padding=2).mean((0, 2, 3))
    torch.testing.assert_close(module.state_dict()[key], 0.999 * initial + batch_mean)


def test_state_dict_restores_a_copy(module):
    restored = copy.deepcopy(module).eval()
    for tensor in restored.state_dict().values():
        tensor.zero_()
    restored.load_state_dict(module.state_dict())
    assert torch.equal(restored(IMAGES), module.eval()(IMAGES))


def test_module_follows_dtype_and_device(module):
    assert module.to(torch.float64)(IMAGES.double()).dtype == torch.float64
    assert module.to("meta").compute_outputs(IMAGES.double().to("meta"))["theta1"].is_meta


def test_raw_pixels_are_rejected(module):
    with pytest.raises(ValueError, match="expected preprocessed float images"):
        module(IMAGES.to(torch.uint8))
