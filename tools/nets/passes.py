"""Graph rewrites that preserve the results and reduce the cost. Each states the conditions under which it is valid.

A pass receives a layer, the layers that produce its inputs, and the shapes of those inputs. It is called only if
every input has that layer as its only consumer. It returns the layers that replace them all, or None.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from mscan.prototxt.recipe import FILTER_COUNT
from mscan.tools.nets.fused_layers import (
    BiasFreeConvolution,
    FoldedConvolution,
    NormPool,
    PackedConvolution,
    RectifiedPooling,
    ScaledBatchNorm,
)
from mscan.tools.nets.graph import Graph
from mscan.tools.nets.layer_types import BatchNorm, Concat, Convolution, Layer, Pooling, ReLU, Scale, Shape

type Shapes = dict[str, Shape]
type Pass = Callable[[Layer, list[Layer], Shapes], list[Layer] | None]

MAX_KERNEL_BRANCH_COUNT = 4


def _has_even_size(shape: Shape) -> bool:
    return shape[2] % 2 == 0 and shape[3] % 2 == 0


def move_pooling_before_relu(layer: Layer, producers: list[Layer], shapes: Shapes) -> list[Layer] | None:
    """ReLU is monotonic, so it commutes with max pooling, and then processes fewer values."""
    match layer, producers:
        case Pooling(method="MAX"), [ReLU() as relu]:
            pooled = (f"{layer.outputs[0]}:unrectified",)
            return [
                replace(layer, inputs=relu.inputs, outputs=pooled),
                replace(relu, inputs=pooled, outputs=layer.outputs),
            ]
    return None


def _apply_to_branches(layer: Layer, concat: Concat) -> list[Layer]:
    branches = []
    for index, value in enumerate(concat.inputs):
        branches.append(replace(layer, inputs=(value,), outputs=(f"{layer.outputs[0]}:{index}",)))
    branch_outputs = tuple(branch.outputs[0] for branch in branches)
    return [*branches, replace(concat, inputs=branch_outputs, outputs=layer.outputs)]


def move_pooling_before_concat(layer: Layer, producers: list[Layer], shapes: Shapes) -> list[Layer] | None:
    """Pooling treats channels independently, so it commutes with their concatenation, which then copies less."""
    match layer, producers:
        case Pooling(), [Concat(axis=1) as concat]:
            return _apply_to_branches(layer, concat)
    return None


def move_relu_before_concat(layer: Layer, producers: list[Layer], shapes: Shapes) -> list[Layer] | None:
    """ReLU is elementwise, so it commutes with concatenation. That makes it adjacent to each branch's pooling."""
    match layer, producers:
        case ReLU(), [Concat(axis=1) as concat]:
            return _apply_to_branches(layer, concat)
    return None


def fuse_pooling_relu(layer: Layer, producers: list[Layer], shapes: Shapes) -> list[Layer] | None:
    """Before ReLU, a 2 x 2 maximum need not order negative values, so it can compare float bits as integers."""
    match layer, producers:
        case ReLU(), [Pooling(is_halving_maximum=True) as pooling] if _has_even_size(shapes[pooling.inputs[0]]):
            return [RectifiedPooling(pooling.name, pooling.inputs, layer.outputs)]
    return None


def fold_batch_norm(layer: Layer, producers: list[Layer], shapes: Shapes) -> list[Layer] | None:
    """At test time BatchNorm is a constant scale and shift, which a convolution with a bias can absorb."""
    match layer, producers:
        case BatchNorm() as norm, [Convolution() as convolution] if convolution.bias_filler is not None:
            return [FoldedConvolution(convolution.name, convolution.inputs, norm.outputs, convolution, norm)]
    return None


def drop_bias_before_batch_norm(layer: Layer, producers: list[Layer], shapes: Shapes) -> list[Layer] | None:
    """In training the batch mean cancels a convolution's bias. Only the stored mean must include it."""
    match layer, producers:
        case BatchNorm(), [Convolution() as convolution]:
            wiring = convolution.name, convolution.inputs, convolution.outputs
            return [BiasFreeConvolution(*wiring, convolution, layer.name), layer]
    return None


def fuse_batch_norm_scale(layer: Layer, producers: list[Layer], shapes: Shapes) -> list[Layer] | None:
    """BatchNorm followed by a per-channel Scale is PyTorch's affine batch normalisation."""
    match layer, producers:
        case Scale() as scale, [BatchNorm() as norm]:
            return [ScaledBatchNorm(norm.name, norm.inputs, scale.outputs, norm, scale)]
    return None


def fuse_batch_norm_pooling(layer: Layer, producers: list[Layer], shapes: Shapes) -> list[Layer] | None:
    """Without Scale, BatchNorm is increasing and commutes with a maximum: only its statistics need the full map."""
    match layer, producers:
        case Pooling(is_halving_maximum=True), [BatchNorm() as norm]:
            return [NormPool(layer.name, norm.inputs, layer.outputs, (norm,))]
    return None


def fuse_norm_pool_concat(layer: Layer, producers: list[Layer], shapes: Shapes) -> list[Layer] | None:
    """NormPool branches without ReLU can write directly into their channels of a concatenation."""
    branches = [producer for producer in producers if isinstance(producer, NormPool) and not producer.has_relu]
    if not (isinstance(layer, Concat) and layer.axis == 1 and len(branches) == len(producers)):
        return None
    inputs = tuple(value for branch in branches for value in branch.inputs)
    norms = tuple(norm for branch in branches for norm in branch.norms)
    return [NormPool(layer.name, inputs, layer.outputs, norms)]


def fuse_norm_pool_relu(layer: Layer, producers: list[Layer], shapes: Shapes) -> list[Layer] | None:
    """NormPool can rectify as it normalises."""
    match layer, producers:
        case ReLU(), [NormPool() as norm_pool]:
            return [replace(norm_pool, outputs=layer.outputs, has_relu=True)]
    return None


def select_norm_pool_kernel(layer: Layer, producers: list[Layer], shapes: Shapes) -> list[Layer] | None:
    """The kernels need ReLU, one eps, and up to 4 convolution outputs of one even size with 32 channels each."""
    if not (isinstance(layer, NormPool) and layer.has_relu and len(producers) <= MAX_KERNEL_BRANCH_COUNT):
        return None
    if not all(isinstance(producer, BiasFreeConvolution) for producer in producers):
        return None
    shape = shapes[layer.inputs[0]]
    is_uniform = all(shapes[value] == shape for value in layer.inputs) and len({norm.eps for norm in layer.norms}) == 1
    if is_uniform and shape[1] == FILTER_COUNT and _has_even_size(shape):
        return [*producers, replace(layer, uses_kernel=True)]
    return None


def pack_first_convolution(layer: Layer, producers: list[Layer], shapes: Shapes) -> list[Layer] | None:
    """A size-preserving 5 x 5 convolution of 3 channels, read by the Triton kernel, can run as space-to-depth."""
    match layer, producers:
        case NormPool(uses_kernel=True) as norm_pool, [BiasFreeConvolution() as producer]:
            convolution = producer.convolution
            geometry = convolution.kernel_size, convolution.stride, convolution.pad, convolution.dilation
            if geometry == ((5, 5), (1, 1), (2, 2), (1, 1)) and shapes[producer.inputs[0]][1] == 3:
                wiring = producer.name, producer.inputs, producer.outputs
                return [PackedConvolution(*wiring, convolution, producer.norm_name), replace(norm_pool, is_packed=True)]
    return None


POOLING_PASSES: tuple[Pass, ...] = (move_pooling_before_relu, move_pooling_before_concat)
INFERENCE_PASSES: tuple[Pass, ...] = (*POOLING_PASSES, move_relu_before_concat, fuse_pooling_relu, fold_batch_norm)
TRAINING_PASSES: tuple[Pass, ...] = (
    *POOLING_PASSES,
    drop_bias_before_batch_norm,
    fuse_batch_norm_scale,
    fuse_batch_norm_pooling,
    fuse_norm_pool_concat,
    fuse_norm_pool_relu,
    select_norm_pool_kernel,
)
CUDA_TRAINING_PASSES: tuple[Pass, ...] = (*TRAINING_PASSES, pack_first_convolution)


def apply_passes(graph: Graph, passes: Sequence[Pass], output_names: Iterable[str]) -> list[Layer]:
    """Return the layers of ``graph`` after each pass in turn. The blobs ``output_names`` keep their values."""
    output_values = [graph.values[name] for name in output_names]
    layers = graph.layers
    for rewrite in passes:
        layers = _apply_pass(rewrite, layers, infer_all_shapes(layers, graph.shapes), output_values)
    return layers


def infer_all_shapes(layers: list[Layer], input_shapes: Shapes) -> Shapes:
    """Return ``input_shapes`` together with the shape of each value that ``layers`` produce."""
    shapes = dict(input_shapes)
    for layer in layers:
        output_shapes = layer.infer_shapes([shapes[value] for value in layer.inputs])
        shapes.update(zip(layer.outputs, output_shapes, strict=True))
    return shapes


def _apply_pass(rewrite: Pass, layers: list[Layer], shapes: Shapes, output_values: list[str]) -> list[Layer]:
    use_counts = Counter([*output_values, *(value for layer in layers for value in layer.inputs)])
    rewritten: dict[tuple[str, ...], Layer] = {}  # by outputs, in execution order
    for layer in layers:
        producers = [rewritten[value,] for value in layer.inputs if (value,) in rewritten and use_counts[value] == 1]
        replacements = rewrite(layer, producers, shapes) if len(producers) == len(layer.inputs) else None
        if replacements is None:
            rewritten[layer.outputs] = layer
            continue
        for producer in producers:
            del rewritten[producer.outputs]
        for replacement in replacements:
            rewritten[replacement.outputs] = replacement
    return list(rewritten.values())
