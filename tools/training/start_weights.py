"""The weights that a run starts from: fusion's from body and part (section 4.2), or those of a model to fine-tune."""

from collections.abc import Sequence

import numpy as np

from mscan.data_prep.errors import MscanError
from mscan.data_prep.store import Store
from mscan.prototxt import nets
from mscan.prototxt.recipe import ARCHITECTURES
from mscan.prototxt.schema import TEST, Message
from mscan.tools.nets.caffe_files import Weights, encode_weights
from mscan.tools.nets.graph import Graph, build_graph
from mscan.tools.progress import logger
from mscan.tools.runs.models import Model

type Classifier = list[np.ndarray]  # weights (class_count, feature_length) and, without feature_norm, biases


def _merge_weights(sources: Sequence[Model]) -> Weights:
    return {layer_name: blobs for source in sources for layer_name, blobs in source.weights.items()}


def has_feature_norm(model: str, sources: Sequence[Model]) -> bool:
    return nets.infer_recipe(model, _merge_weights(sources)).feature_norm


def _find_source_classifiers(model: str, sources: Sequence[Model]) -> list[Classifier]:
    """Return the classifier of each of the architecture's source models, or [] unless all have the same classes."""
    weights = _merge_weights(sources)
    layer_names = [nets.get_classifier_name(name) for name in ARCHITECTURES[model].source_models]
    if not all(name in weights for name in layer_names):
        return []
    class_counts = {len(weights[name][0]) for name in layer_names}
    training_sets = {(source.settings.fingerprint, source.settings.split) for source in sources if source.settings}
    if len(class_counts) > 1 or len(training_sets) > 1:
        return []
    return [weights[name] for name in layer_names]


def _concatenate_classifiers(classifiers: list[Classifier]) -> Classifier | None:
    """Concatenate the weights along the feature axis and average the biases. Return None if only some have biases."""
    if len({len(classifier) for classifier in classifiers}) != 1:
        return None
    weights, *biases = zip(*classifiers, strict=True)
    return [np.hstack(weights), *(np.mean(bias, axis=0) for bias in biases)]


def is_fine_tuning(model: str, sources: Sequence[Model], store: Store) -> bool:
    """Return False if ``sources`` is empty, or is the architecture's source models trained on ``store``."""
    if not sources:
        return False
    classifiers = _find_source_classifiers(model, sources)
    if not classifiers or len(classifiers[0][0]) != store.info.class_count:
        return True
    training_set = (store.fingerprint, store.info.split)
    return any(
        source.settings and (source.settings.fingerprint, source.settings.split) != training_set for source in sources
    )


def _collect_backbone_weights(model: str, graph: Graph, sources: Sequence[Model]) -> Weights:
    """Return the weights of each layer of ``graph`` below the classifier, each from exactly one source."""
    classifier_name = nets.get_classifier_name(model)
    weights: Weights = {}
    for layer_name in graph.get_blob_shapes():
        if layer_name == classifier_name:
            continue
        providers = [source for source in sources if layer_name in source.weights]
        if len(providers) > 1:
            raise MscanError(
                f"{providers[0].name} and {providers[1].name} both contain the layer {layer_name}; pass only one"
            )
        if providers:
            weights[layer_name] = providers[0].weights[layer_name]
    # These layers can start from their fillers.
    optional_layers = {classifier_name, *nets.FEATURE_NORM_LAYERS}
    missing_layers = [name for name in graph.find_mismatched_layers(weights) if name not in optional_layers]
    if missing_layers:
        source_names = " and ".join(source.name for source in sources)
        raise MscanError(
            f"{len(missing_layers)} layers of {model}, first {missing_layers[0]}, get no weights from {source_names}"
        )
    return weights


def collect_start_weights(model: str, graph: Graph, sources: Sequence[Model], store: Store) -> Weights:
    """Return the initial weights of the training net ``graph``. They omit a classifier that has to start at zero."""
    weights = _collect_backbone_weights(model, graph, sources)
    if not is_fine_tuning(model, sources, store):
        classifier_name = nets.get_classifier_name(model)
        classifier = _concatenate_classifiers(_find_source_classifiers(model, sources))
        # It does not fit if feature_norm differs between the sources and the new run.
        if classifier and classifier_name not in graph.find_mismatched_layers({classifier_name: classifier}):
            weights[classifier_name] = classifier
    return weights


def match_layers_by_name(net: Message, sources: Sequence[Model]) -> Weights:
    """Return the weights that Caffe's ``-weights`` would copy into a user's net, and log the layers that get none."""
    source_weights = _merge_weights(sources)
    weights = {layer.name: source_weights[layer.name] for layer in net.layer if layer.name in source_weights}
    if sources and not weights:
        raise MscanError(f"--weights {sources[0].name} has no layer with the name of a layer of the net")
    new_layers = [layer.name for layer in net.layer if layer.param and layer.name not in weights]
    if sources and new_layers:
        logger.info(f"These layers start from their fillers: {', '.join(new_layers)}.")
    return weights


def encode_fused_weights(model: str, sources: Sequence[Model]) -> bytes:
    """Return a ``.caffemodel`` with the initial weights of ``model``, including its classifier, without a store."""
    recipe = nets.infer_recipe(model, _merge_weights(sources))
    graph = build_graph(nets.build_deploy_net(recipe), TEST)
    weights = _collect_backbone_weights(model, graph, sources)
    source_names = " and ".join(source.name for source in sources)
    classifiers = _find_source_classifiers(model, sources)
    if not classifiers:
        raise MscanError(f"{source_names} do not contain classifiers of the same identities")
    classifier = _concatenate_classifiers(classifiers)
    if classifier is None:
        raise MscanError(f"{source_names} were trained with different values of --feature-norm")
    weights[nets.get_classifier_name(model)] = classifier
    return encode_weights(graph.name, weights)
