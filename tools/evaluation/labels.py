"""The JSON keys of query modes and scores, and their labels in tables and charts."""

RANKS = (1, 5, 10, 20, 30)
RANK_BY_KEY = {f"rank{rank}": rank for rank in RANKS}

QUERY_MODE_LABELS = {"single_query": "single query", "multi_query": "multiple query", "swapped_views": "views swapped"}
SCORE_LABELS = {key: f"rank-{rank}" for key, rank in RANK_BY_KEY.items()} | {
    "mAP": "mAP",
    "mAP_non_interpolated": "non-interpolated mAP",
}
