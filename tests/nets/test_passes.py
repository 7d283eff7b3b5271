import math

import pytest
from google.protobuf import text_format

from mscan.prototxt import nets
from mscan.prototxt.recipe import Recipe
from mscan.prototxt.schema import TEST, TRAIN, NetParameter
from mscan.prototxt.text import render_prototxt
from mscan.tools.nets import passes
from mscan.tools.nets.cost import compute_cost
from mscan.tools.nets.fused_layers import NormPool
from mscan.tools.nets.graph import build_graph


def rewrite_body(pass_list, old="", new="", output_names=("feature",)):
    text = render_prototxt(nets.build_deploy_net(Recipe("body"))).replace(old, new)
    graph = build_graph(text_format.Parse(text, NetParameter()), TRAIN)
    return passes.apply_passes(graph, pass_list, output_names)


def get_type_names(layers):
    return [type(layer).__name__ for layer in layers]


def test_training_passes_leave_one_fused_layer_for_each_layer_of_table_1():
    multi_dilation_layer = [*["BiasFreeConvolution"] * 3, "NormPool"]
    expected = ["BiasFreeConvolution", "NormPool", *multi_dilation_layer * 4, "InnerProduct"]
    layers = rewrite_body(passes.TRAINING_PASSES)
    assert get_type_names(layers) == expected
    assert all(layer.uses_kernel for layer in layers if isinstance(layer, NormPool))


def test_inference_passes_fold_every_batch_norm():
    assert "BatchNorm" not in get_type_names(rewrite_body(passes.INFERENCE_PASSES))


def test_cuda_passes_pack_only_the_first_convolution():
    type_names = get_type_names(rewrite_body(passes.CUDA_TRAINING_PASSES))
    assert type_names[0] == "PackedConvolution"
    assert type_names.count("PackedConvolution") == 1


def test_average_pooling_is_not_moved_before_relu():
    assert get_type_names(rewrite_body(passes.TRAINING_PASSES, "MAX", "AVE"))[1:4] == ["BatchNorm", "ReLU", "Pooling"]


@pytest.mark.parametrize(("old", "new"), [("num_output: 32", "num_output: 16"), ("dim: 160", "dim: 161")])
def test_kernels_are_not_selected_for_other_shapes(old, new):
    layers = rewrite_body(passes.CUDA_TRAINING_PASSES, old, new)
    assert "PackedConvolution" not in get_type_names(layers)
    assert not any(layer.uses_kernel for layer in layers if isinstance(layer, NormPool))


def test_requested_output_is_not_fused_away():
    layers = rewrite_body(passes.INFERENCE_PASSES, output_names=["body/conv0"])
    assert get_type_names(layers)[:3] == ["FoldedConvolution", "ReLU", "Pooling"]


def compute_model_cost(model):
    return compute_cost(build_graph(nets.build_deploy_net(Recipe.from_model(model)), TEST))


def test_cost_of_body_follows_from_table_1():
    weight_counts = [3 * 25 * 32, 32 * 9 * 96, 96 * 9 * 96, 96 * 9 * 96, 96 * 9 * 96, 960 * 128]
    pixel_counts = [160 * 64, 80 * 32, 40 * 16, 20 * 8, 10 * 4, 1]
    cost = compute_model_cost("body")
    assert cost.parameter_count == sum(weight_counts) + 32 + 4 * 96 + 128
    assert cost.flop_count == 2 * math.sumprod(weight_counts, pixel_counts)


def test_plus_needs_at_most_half_of_fusions_flops():
    assert compute_model_cost("plus").flop_count <= compute_model_cost("fusion").flop_count / 2
