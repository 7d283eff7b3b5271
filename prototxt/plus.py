"""The ``plus`` architecture, which is not from the paper. It uses only stock Caffe layers.

The first three layers of MSCAN lead to 20 x 8 maps. Residual bottlenecks with MSCAN's multi-dilation convolution
follow at that resolution, then a 1 x 1 expansion, global average pooling and one FC layer.
"""

from mscan.prototxt.builder import NetBuilder
from mscan.prototxt.recipe import FILTER_COUNT

FEATURE_LAYER = "fc_plus"
STEM_DEPTH = 3
STAGE_COUNT, BLOCKS_PER_STAGE = 2, 3
STAGE_WIDTH, BOTTLENECK_WIDTH, EXPANSION_WIDTH = 256, 64, 768
FEATURE_SIZE = 256


def _add_norm_and_scale(builder: NetBuilder, name: str, blob: str) -> str:
    builder.add_batch_norm(f"{name}_bn", blob)
    param = builder.get_param_specs(1)
    return builder.add_layer(f"{name}_scale", "Scale", [blob], [blob], param=param, scale_param={"bias_term": True})


def _add_multi_dilation_layer(builder: NetBuilder, name: str, bottom: str) -> str:
    branches = []
    for dilation in range(1, builder.architecture.dilation_count + 1):
        branches.append(builder.add_convolution(f"{name}_d{dilation}", bottom, FILTER_COUNT, 3, dilation))
    return _add_norm_and_scale(builder, name, builder.add_layer(name, "Concat", branches))


def _add_pointwise_layer(builder: NetBuilder, name: str, bottom: str, width: int) -> str:
    return _add_norm_and_scale(builder, name, builder.add_convolution(name, bottom, width, 1))


def _add_relu(builder: NetBuilder, blob: str) -> str:
    return builder.add_relu(f"{blob}_relu", blob)


def _add_residual_block(builder: NetBuilder, name: str, bottom: str) -> str:
    reduced = _add_relu(builder, _add_pointwise_layer(builder, f"{name}_reduce", bottom, BOTTLENECK_WIDTH))
    context = _add_relu(builder, _add_multi_dilation_layer(builder, f"{name}_conv", reduced))
    residual = _add_pointwise_layer(builder, f"{name}_expand", context, STAGE_WIDTH)
    return _add_relu(builder, builder.add_layer(name, "Eltwise", [bottom, residual]))


def add_plus_feature(builder: NetBuilder, top: str) -> str:
    """Add the layers from ``data`` to the blob ``top``."""
    blob = builder.add_mscan("plus", "data", depth=STEM_DEPTH)
    for stage in range(STEM_DEPTH, STEM_DEPTH + STAGE_COUNT):
        blob = _add_relu(builder, _add_pointwise_layer(builder, f"plus/conv{stage}", blob, STAGE_WIDTH))
        for block in range(1, BLOCKS_PER_STAGE + 1):
            blob = _add_residual_block(builder, f"plus/res{stage}_{block}", blob)
    blob = _add_relu(builder, _add_pointwise_layer(builder, "plus/expansion", blob, EXPANSION_WIDTH))
    pooling_param = {"pool": "AVE", "global_pooling": True}
    blob = builder.add_layer("plus/global_pool", "Pooling", [blob], pooling_param=pooling_param)
    return builder.add_feature_layer(FEATURE_LAYER, blob, FEATURE_SIZE, top)
