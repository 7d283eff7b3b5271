"""Each benchmark's protocol: which rows of a features file are compared, under which metric, and by which score."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from mscan.data_prep.errors import MscanError
from mscan.data_prep.specs import DATASET_SPECS, LABELLED_DATASET_NAMES, DatasetSpec
from mscan.tools.evaluation.distances import Distances, Metric, QuadraticDistances, normalise_features
from mscan.tools.evaluation.feature_set import FeatureSet, check_feature_lengths
from mscan.tools.evaluation.features_file import FeaturesFile
from mscan.tools.evaluation.kissme import learn_kissme
from mscan.tools.evaluation.scores import Scores, average_splits, compute_retrieval_scores, compute_single_shot_scores
from mscan.tools.evaluation.xqda import learn_xqda


@dataclass(frozen=True)
class EvaluationConfig:
    metric: str = "euclidean"  # or "xqda" or "kissme", which are learned from the train group
    rerank: bool = False
    pooling: str = "mean"  # of a multiple query: "mean" or "max"
    seed: int = 1  # of the pairs that a metric is learned from
    pca_dimension: int | None = None  # KISSME's


_DEFAULT_CONFIG = EvaluationConfig()


def evaluate_retrieval(query: FeatureSet, gallery: FeatureSet, rerank: bool = False) -> Scores:
    """Score features by Market-1501's protocol, with Euclidean distances between the L2-normalised rows."""
    check_feature_lengths({"query": query, "gallery": gallery})
    return compute_retrieval_scores(_create_distances(query, gallery, None, rerank), query, gallery)


def evaluate_file(file: FeaturesFile, config: EvaluationConfig = _DEFAULT_CONFIG) -> dict[str, Scores]:
    """Score a features file by the protocol that it names.

    Returns:
        The scores under ``single_query`` and, where the protocol has them, ``multi_query`` or ``swapped_views``.

    Raises:
        MscanError: If the file is invalid, or lacks a group that ``config`` needs.
    """
    if "query" not in file:
        raise MscanError(f"{file.path} has no query group; for labelled images, extract with --dataset folder")
    spec = get_dataset_spec(file)
    group_names = ["query", "gallery"]
    if config.metric != "euclidean":
        if "train" not in file:
            raise MscanError(f"{file.path} has no train group for --metric {config.metric}; extract with --with-train")
        group_names.append("train")
    if "multi_query" in file:
        group_names.append("multi_query")
    groups = {name: file.read_feature_set(name) for name in group_names}
    splits = file.read_splits() if spec.is_single_shot else None
    try:
        check_feature_lengths(groups)
        if spec.is_single_shot:
            return _evaluate_single_shot(groups, splits, config)
        return _evaluate_query_modes(groups, spec, config)
    except (MscanError, np.linalg.LinAlgError) as error:
        raise MscanError(f"{file.path}: {error}") from error


def get_dataset_spec(file: FeaturesFile) -> DatasetSpec:
    """Return the dataset whose protocol scores ``file``."""
    protocol = file.attributes.protocol
    if protocol not in LABELLED_DATASET_NAMES:
        known_names = ", ".join(LABELLED_DATASET_NAMES)
        raise MscanError(f"{file.path}: attribute protocol is {protocol!r}; expected one of {known_names}")
    return DATASET_SPECS[protocol]


def pool_queries(query: FeatureSet, members: FeatureSet, pooling: str, normalise: bool) -> FeatureSet:
    """Replace each query by the pooled features of all ``members`` with its identity and camera.

    Args:
        query: The Q single queries.
        members: The rows to pool.
        pooling: "mean" or "max".
        normalise: Whether to L2-normalise the members first. Market-1501's program does; for MARS the paper's
            author does not.

    Returns:
        The Q multiple queries, with float64 features.
    """
    member_indices = defaultdict(list)
    for index, key in enumerate(zip(members.pids.tolist(), members.cameras.tolist(), strict=True)):
        member_indices[key].append(index)
    pooled_features = np.empty(query.features.shape)
    for index, (pid, camera) in enumerate(zip(query.pids.tolist(), query.cameras.tolist(), strict=True)):
        if (pid, camera) not in member_indices:
            raise MscanError(f"the multiple query has no row with pid {pid} and camera {camera} to pool")
        features = members.features[member_indices[pid, camera]].astype(float)
        if normalise:
            features = normalise_features(features)
        pooled_features[index] = features.max(0) if pooling == "max" else features.mean(0)
    return FeatureSet.from_arrays(pooled_features, query.pids, query.cameras, "pooled query")


def _learn_metric(train: FeatureSet | None, config: EvaluationConfig) -> Metric | None:
    if train is None:
        return None
    features, rng = normalise_features(train.features), np.random.RandomState(config.seed)
    if config.metric == "kissme":
        return learn_kissme(features, train.pids, train.cameras, rng, config.pca_dimension)
    return learn_xqda(features, train.pids, train.cameras, rng)


def _create_distances(query: FeatureSet, gallery: FeatureSet, metric: Metric | None, rerank: bool) -> Distances:
    distances = QuadraticDistances(query.features, gallery.features, metric)
    if not rerank:
        return distances
    from mscan.tools.evaluation.rerank import RerankedDistances  # Importing SciPy takes longer than most evaluations.

    return RerankedDistances(distances)


def _evaluate_query_modes(
    groups: dict[str, FeatureSet], spec: DatasetSpec, config: EvaluationConfig
) -> dict[str, Scores]:
    gallery = groups["gallery"]
    metric = _learn_metric(groups.get("train"), config)
    queries_by_mode = {"single_query": groups["query"]}
    if spec.has_tracklets or "multi_query" in groups:
        members = groups.get("multi_query", gallery)
        queries_by_mode["multi_query"] = pool_queries(groups["query"], members, config.pooling, not spec.has_tracklets)
    return {
        query_mode: compute_retrieval_scores(_create_distances(query, gallery, metric, config.rerank), query, gallery)
        for query_mode, query in queries_by_mode.items()
    }


def _evaluate_single_shot(
    groups: dict[str, FeatureSet], splits: np.ndarray | None, config: EvaluationConfig
) -> dict[str, Scores]:
    """Score both directions on each split, with a metric learned without that split's test identities."""
    if splits is None:
        splits = np.r_[groups["query"].pids, groups["gallery"].pids][None]
    split_scores = defaultdict(list)
    for split_number, test_pids in enumerate(splits, 1):
        subsets = {
            name: group.select(np.isin(group.pids, test_pids, invert=name == "train")) for name, group in groups.items()
        }
        first_view, second_view = subsets["query"], subsets["gallery"]
        if not len(first_view) or not len(second_view):
            raise MscanError(f"split {split_number} has no query or no gallery row")
        metric = _learn_metric(subsets.get("train"), config)
        directions = {"single_query": (first_view, second_view), "swapped_views": (second_view, first_view)}
        for query_mode, (probes, gallery) in directions.items():
            distances = _create_distances(probes, gallery, metric, config.rerank)
            split_scores[query_mode].append(compute_single_shot_scores(distances, probes, gallery))
    return {query_mode: average_splits(scores_list) for query_mode, scores_list in split_scores.items()}
