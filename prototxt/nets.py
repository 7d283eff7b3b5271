"""Generates the training and deploy net of each model: Figure 2 and section 3.3 of the paper."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from mscan.prototxt import parts, plus
from mscan.prototxt import recipe as paper
from mscan.prototxt.builder import NET_NAME_PREFIX, XAVIER_FILLER, NetBuilder
from mscan.prototxt.recipe import Recipe, StoreInfo
from mscan.prototxt.schema import TEST, TRAIN, Message

FEATURE_BLOB = "feature"
THETA_BLOBS = ("theta1", "theta2", "theta3")
FEATURE_NORM_LAYERS = ("fc_body_bn", "fc_part_bn", f"{plus.FEATURE_LAYER}_bn")
_AUGMENTATION_FIELDS = ("shift", "zoom", "erase", "jitter")


def _add_part_branch(builder: NetBuilder, top: str) -> str:
    is_latent = builder.architecture.parts == "latent"
    crops = parts.add_latent_parts(builder) if is_latent else parts.add_rigid_parts(builder)
    part_features = []
    for part, crop in enumerate(crops, 1):
        maps = builder.add_mscan(f"part{part}", crop)
        part_features.append(builder.add_inner_product(f"fc_part{part}", maps, paper.FC_EACH_PART_SIZE))
    concatenated = builder.add_layer("parts", "Concat", part_features)
    return builder.add_feature_layer("fc_part", concatenated, paper.FC_PART_SIZE, top)


def _add_feature(builder: NetBuilder) -> None:
    """Add the layers from ``data`` to ``feature``: FC_body, FC_part, or their concatenation (section 3.3)."""
    architecture = builder.architecture
    if not architecture.is_from_paper:
        plus.add_plus_feature(builder, FEATURE_BLOB)
        return
    has_both_branches = architecture.has_body and architecture.parts
    top = "" if has_both_branches else FEATURE_BLOB
    branches = []
    if architecture.has_body:
        maps = builder.add_mscan("body", "data")
        branches.append(builder.add_feature_layer("fc_body", maps, paper.FC_BODY_SIZE, top))
    if architecture.parts:
        branches.append(_add_part_branch(builder, top))
    if has_both_branches:
        builder.add_layer(FEATURE_BLOB, "Concat", branches)


def _add_data_layers(builder: NetBuilder, store: StoreInfo) -> None:
    recipe = builder.recipe
    source: dict[str, Any] = {"store": store.path}
    if store.split:
        source["split"] = store.split
    augmentation = {name: getattr(recipe, name) for name in _AUGMENTATION_FIELDS if getattr(recipe, name)}
    configs = {
        TRAIN: {**source, "subset": "train", "batch_size": recipe.batch_size, "seed": recipe.seed, **augmentation}
    }
    if store.validation_image_count:  # With batch_size 1, each image counts exactly once.
        configs[TEST] = {**source, "subset": "val", "batch_size": 1}
    for phase, config in configs.items():
        fields = {"top": ["data", "label"], "include": [{"phase": phase}]}
        builder.add_python_layer("data", "shuffled_data.ShuffledData", [], config, **fields)


def build_training_net(recipe: Recipe, store: StoreInfo, pretrained: bool = False) -> Message:
    """Return the net for training and validation, which ends in the softmax loss of Eq. 6.

    With ``pretrained`` the classifier starts at zero: the large loss of a random one would destroy the features.
    """
    builder = NetBuilder(recipe, training=True)
    _add_data_layers(builder, store)
    _add_feature(builder)
    scores = builder.add_inner_product(
        get_classifier_name(recipe.model),
        FEATURE_BLOB,
        store.class_count,
        filler={"type": "constant"} if pretrained else XAVIER_FILLER,
        has_bias=not recipe.feature_norm,
    )
    if recipe.label_smoothing:
        class_path = "smoothed_softmax_loss.SmoothedSoftmaxLoss"
        parameters = {"smoothing": recipe.label_smoothing}
        builder.add_python_layer("loss_cls", class_path, [scores, "label"], parameters, loss_weight=[1])
    else:
        builder.add_layer("loss_cls", "SoftmaxWithLoss", [scores, "label"])
    if store.validation_image_count:
        builder.add_layer("accuracy", "Accuracy", [scores, "label"], include=[{"phase": TEST}])
    return builder.net


def build_deploy_net(recipe: Recipe) -> Message:
    """Return the net from preprocessed images (``data``) to ``feature``."""
    builder = NetBuilder(recipe, training=False)
    shape = {"dim": [1, 3, paper.INPUT_HEIGHT, paper.INPUT_WIDTH]}
    builder.add_layer("data", "Input", [], input_param={"shape": [shape]})
    _add_feature(builder)
    return builder.net


def infer_recipe(model: str, layer_names: Collection[str]) -> Recipe:
    """Return a recipe whose deploy net fits weights of ``model`` that contain the layers ``layer_names``."""
    return Recipe.from_model(model, feature_norm=any(name in layer_names for name in FEATURE_NORM_LAYERS))


def get_model_name(net: Message) -> str:
    """Return the model that a net, or its weights, is named after."""
    return str(net.name.partition(NET_NAME_PREFIX)[2])


def get_classifier_name(model: str) -> str:
    """The name differs by model, since Caffe aborts on loading a layer with the same name and another shape."""
    return f"classifier_{model}"
