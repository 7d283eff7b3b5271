"""The nearest gallery images of the queries with the highest and the lowest AP."""

import numpy as np

from mscan.data_prep.dataset import JUNK
from mscan.tools.evaluation.distances import QuadraticDistances
from mscan.tools.evaluation.features_file import FeaturesFile
from mscan.tools.evaluation.neighbours import find_nearest_neighbours
from mscan.tools.evaluation.protocols import evaluate_retrieval
from mscan.tools.pages.images import Thumbnail, encode_image_url
from mscan.tools.search.origin import ImageOrigin

_QUERY_COUNT = 3
_RANK_COUNT = 10


def _select_distinct_identities(query_indices: np.ndarray, pids: np.ndarray) -> np.ndarray:
    """Return the first ``_QUERY_COUNT`` of ``query_indices`` that have distinct pids."""
    first_occurrences = np.unique(pids[query_indices], return_index=True)[1]
    return query_indices[np.sort(first_occurrences)][:_QUERY_COUNT]


def build_ranked_lists(file: FeaturesFile, origin: ImageOrigin) -> dict[str, list[list[Thumbnail]]]:
    """Return the lists of good and of bad queries, by heading. Each list is a query followed by its nearest images."""
    if "query/names" not in file or "gallery/names" not in file:
        return {}
    query, gallery = file.read_feature_set("query"), file.read_feature_set("gallery")
    average_precisions = evaluate_retrieval(query, gallery).query_scores["mAP"]
    matched_count = np.isfinite(average_precisions).sum()
    order = np.argsort(-average_precisions, kind="stable")[:matched_count]
    good_indices = _select_distinct_identities(order, query.pids)
    bad_indices = _select_distinct_identities(order[~np.isin(order, good_indices)][::-1], query.pids)

    def create_thumbnail(name: str, caption: str, css_class: str) -> Thumbnail:
        return Thumbnail(encode_image_url(origin.load_image(name)), caption, name, css_class)

    def build_list(query_index: int) -> list[Thumbnail]:
        is_match = gallery.pids == query.pids[query_index]
        is_junk = (gallery.pids == JUNK) | (is_match & (gallery.cameras == query.cameras[query_index]))
        non_junk_indices = np.flatnonzero(~is_junk)
        distances = QuadraticDistances(query.features[[query_index]], gallery.features[non_junk_indices])
        nearest_indices = non_junk_indices[find_nearest_neighbours(distances, _RANK_COUNT).indices[0]]
        (query_name,) = file.read_names("query", [query_index])
        thumbnails = [create_thumbnail(query_name, f"AP {100 * average_precisions[query_index]:.0f}", "query")]
        nearest_names = file.read_names("gallery", nearest_indices)
        for rank, (index, name) in enumerate(zip(nearest_indices, nearest_names, strict=True), 1):
            mark, css_class = ("\N{CHECK MARK}", "match") if is_match[index] else ("\N{BALLOT X}", "mismatch")
            thumbnails.append(create_thumbnail(name, f"{rank} {mark}", css_class))
        return thumbnails

    return {
        heading: [build_list(index) for index in query_indices.tolist()]
        for heading, query_indices in (("Good queries", good_indices), ("Bad queries", bad_indices))
        if len(query_indices)
    }
