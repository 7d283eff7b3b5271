import numpy as np
import pytest
import torch

from mscan.layers.sampling import Crop, compute_boxes
from tests.support import load_golden, run_in_pycaffe

GOLDEN = load_golden("layers")
LOSSES = {
    "center": ("center_loss", "CenterLoss", '{"center": [0, 0.6], "alpha": 0.5}'),
    "positive": ("positive_scale_loss", "PositiveScaleLoss", '{"beta": 0.1}'),
    "inside": ("inside_loss", "InsideLoss", '{"gamma": 1.0}'),
}
INPUTS = """force_backward: true
layer { name: "in" type: "Input" top: "images" top: "theta"
        input_param { shape { dim: [8, 3, 20, 8] } shape { dim: [8, 4] } } }
"""
# Runs a net forward and backward, and takes central differences of its total loss in theta.
FORWARD_AND_BACKWARD = """
open("net", "w").write(args[0])
net = caffe.Net("net", caffe.TRAIN)
net.blobs["images"].data[...] = inputs["images"]

def compute_loss(theta):
    net.blobs["theta"].data[...] = theta
    top = net.forward()["top"].astype(float)
    return (top * (inputs["crop_grad"] if top.size > 1 else net.blob_loss_weights["top"])).sum()

steps = 1e-3 * np.eye(32).reshape(32, 8, 4)
differences = [compute_loss(inputs["theta"] + step) - compute_loss(inputs["theta"] - step) for step in steps]
outputs["numeric"] = np.reshape(differences, (8, 4)) / 2e-3
compute_loss(inputs["theta"])
for _ in range(2):  # A second pass must overwrite the gradients, not add to them.
    net.backward(**({"top": inputs["crop_grad"]} if net.blobs["top"].count > 1 else {}))
outputs.update(top=net.blobs["top"].data, theta=net.blobs["theta"].diff, images=net.blobs["images"].diff)
"""
SAMPLER = "affine_sampler", "AffineSampler", '{"height": 12, "width": 7}'


def run_layer(module, layer, param_str, wiring, **overrides):
    python = f'module: "mscan.layers.{module}" layer: "{layer}" param_str: \'{param_str}\''
    net = INPUTS + f'layer {{ name: "tested" type: "Python" top: "top" {wiring} python_param {{ {python} }} }}'
    return run_in_pycaffe(FORWARD_AND_BACKWARD, net, **{**GOLDEN, **overrides})


@pytest.mark.parametrize("name", LOSSES)
def test_loss_in_caffe_matches_golden_and_finite_differences_at_weight_one_tenth(caffe, name):
    outputs = run_layer(*LOSSES[name], 'bottom: "theta" loss_weight: 0.1')
    assert outputs["top"].item() == pytest.approx(GOLDEN[name].item(), abs=1e-6)
    assert np.abs(outputs["theta"]).max() > 1e-3
    np.testing.assert_allclose(outputs["theta"], 0.1 * GOLDEN[f"{name}_grad"], atol=1e-6)
    np.testing.assert_allclose(outputs["theta"], outputs["numeric"], atol=5e-5)


def test_sampler_in_caffe_matches_golden(caffe):
    outputs = run_layer(*SAMPLER, 'bottom: "images" bottom: "theta"')
    np.testing.assert_allclose(outputs["top"], GOLDEN["crops"], atol=2e-5)
    np.testing.assert_allclose(outputs["images"], GOLDEN["images_grad"], atol=1e-4)
    np.testing.assert_allclose(outputs["theta"], GOLDEN["theta_grad"], atol=2e-3, rtol=1e-4)


def test_sampler_in_caffe_matches_finite_differences_at_weight_one_tenth(caffe):
    """No sampling position is within one finite-difference step of an integer, where the slope is discontinuous."""
    theta = np.array([[7 / 8, 0.155, 0.6, 0.06 + 0.1 * index] for index in range(-4, 4)])
    outputs = run_layer(
        *SAMPLER,
        'bottom: "images" bottom: "theta" loss_weight: 0.1',
        theta=theta,
        crop_grad=np.full((8, 3, 12, 7), 0.1),
    )
    assert np.abs(outputs["theta"]).mean() > 0.5
    np.testing.assert_allclose(outputs["theta"], outputs["numeric"], atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("library", [np, torch])
def test_sampler_maths_matches_golden_in_float64(library):
    images, theta, gradient = (library.asarray(GOLDEN[name]) for name in ("images", "theta", "crop_grad"))
    crop = Crop(images, theta, (12, 7), library)
    columns, image_gradient = crop.compute_gradients(gradient, include_images=True)
    np.testing.assert_allclose(crop.pixels, GOLDEN["crops"], atol=1e-8)
    np.testing.assert_allclose(library.stack(columns, 1), GOLDEN["theta_grad"], atol=1e-5)
    np.testing.assert_allclose(image_gradient, GOLDEN["images_grad"], atol=1e-5)


def test_the_first_prior_is_the_lower_body():
    assert compute_boxes(np.array([0.9, 0, 0.4, 0.6])) == pytest.approx([0.05, 0.6, 0.95, 1])
