"""The ranking core of every protocol: count the negatives that precede each good gallery item.

A *negative* is a gallery item of another identity than the query's. The gallery is never sorted as a whole. A float32
matrix product selects the *candidates*: the negatives that can precede a query's farthest good item. A candidate
within the rounding error of a good item's distance is *ambiguous*, and is ordered in float64.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mscan.tools.evaluation.distances import (
    BLOCK_BITS,
    Distances,
    Tile,
    argsort_pairs,
    split_into_blocks,
    split_into_tiles,
)
from mscan.tools.evaluation.threads import map_on_all_cpus, split_range

_DISTANCE_BITS = 27  # A sort key is (row, quantised distance, flat index in the block), in 13 + 27 + 22 bits.
_INDEX_MASK = 2**BLOCK_BITS - 1
_PAIRS_PER_THREAD = 8192


def concatenate_ranges(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the concatenation of ``range(starts[i], ends[i])`` over all i."""
    lengths = np.maximum(ends - starts, 0)
    output_offsets = np.cumsum(lengths) - lengths
    return np.arange(lengths.sum()) + np.repeat(starts - output_offsets, lengths)


def find_same_identity_pairs(query_pids: np.ndarray, gallery_pids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows (P,) and columns (P,) of all pairs with equal pids, sorted by row and then by column."""
    order = np.argsort(gallery_pids, kind="stable")
    sorted_pids = gallery_pids[order]
    starts = np.searchsorted(sorted_pids, query_pids, "left")
    ends = np.searchsorted(sorted_pids, query_pids, "right")
    return np.repeat(np.arange(len(query_pids)), ends - starts), order[concatenate_ranges(starts, ends)]


@dataclass(frozen=True)
class _SortedBlock:
    """The positions of a block's P good pairs among its C sorted candidates.

    Attributes:
        keys: The sort keys of the candidates, ascending, (C,).
        columns: The gallery index of each column of the block.
        row_starts: For each good pair, the index of the first candidate in its row, (P,).
        lower_bounds: For each good pair, the index of the first candidate that may not precede it, (P,).
        ambiguous_indices: The indices of the A ambiguous candidates, ascending, (A,).
        exact_order: The permutation that sorts the good pairs followed by the ambiguous candidates, (P + A,).
    """

    keys: np.ndarray
    columns: np.ndarray
    row_starts: np.ndarray
    lower_bounds: np.ndarray
    ambiguous_indices: np.ndarray
    exact_order: np.ndarray

    def count_preceding(self) -> np.ndarray:
        """Return the number of candidates that precede each good pair in its row, (P,)."""
        pair_count = len(self.lower_bounds)
        is_ambiguous = self.exact_order >= pair_count
        ambiguous_counts = np.empty(pair_count, np.int64)
        ambiguous_counts[self.exact_order[~is_ambiguous]] = np.cumsum(is_ambiguous)[~is_ambiguous]
        unambiguous_counts = self.lower_bounds - np.searchsorted(self.ambiguous_indices, self.lower_bounds)
        return unambiguous_counts + ambiguous_counts - self.row_starts

    def count_preceding_by_label(self, labels: np.ndarray, label_count: int) -> np.ndarray:
        """Return the same counts separately for each label of the gallery items, (P, label_count).

        Each candidate is counted at the first good pair that follows it, and the counts are accumulated along a row.
        """
        pair_count, candidate_count = len(self.lower_bounds), len(self.keys)
        is_ambiguous = self.exact_order >= pair_count
        pair_order = self.exact_order[~is_ambiguous]

        # For each candidate, the position in pair_order of the first good pair that follows it.
        next_pairs = np.cumsum(np.bincount(self.lower_bounds, minlength=candidate_count + 1))[:-1]
        sorted_ambiguous_indices = self.ambiguous_indices[self.exact_order[is_ambiguous] - pair_count]
        next_pairs[sorted_ambiguous_indices] = np.cumsum(~is_ambiguous)[is_ambiguous]
        row_starts = np.r_[self.row_starts[pair_order], candidate_count]
        is_in_same_row = row_starts[next_pairs] <= np.arange(candidate_count)

        block_columns = (self.keys[is_in_same_row] & _INDEX_MASK) % len(self.columns)
        bins = (next_pairs[is_in_same_row] + 1) * label_count + labels[self.columns][block_columns]
        histogram = np.bincount(bins, minlength=(pair_count + 1) * label_count).reshape(-1, label_count)
        cumulative_counts = histogram.cumsum(0)
        first_pairs_of_rows = np.searchsorted(row_starts, row_starts[:-1])
        counts = cumulative_counts[1:] - cumulative_counts[first_pairs_of_rows]
        return counts[np.argsort(pair_order)]


type _BlockCounter = Callable[[_SortedBlock], np.ndarray]


class GoodPairs:
    """The P good pairs of a query set, which can be ranked against any subset of the gallery.

    Args:
        distances: The (Q, G) distance matrix.
        query_pids: (Q,).
        gallery_pids: (G,).
        rows: The query index of each good pair, ascending, (P,).
        columns: The gallery index of each good pair, (P,).
    """

    def __init__(
        self,
        distances: Distances,
        query_pids: np.ndarray,
        gallery_pids: np.ndarray,
        rows: np.ndarray,
        columns: np.ndarray,
    ) -> None:
        self._distances = distances
        self._query_pids = query_pids
        self._gallery_pids = gallery_pids
        self._rows = rows
        self._columns = columns
        chunks = split_range(len(rows) or 1, _PAIRS_PER_THREAD)
        exact_chunks = map_on_all_cpus(lambda chunk: distances.compute_exact(rows[chunk], columns[chunk]), chunks)
        self._exact_distances = np.concatenate(exact_chunks)

    def count_preceding_negatives(self, columns: np.ndarray) -> np.ndarray:
        """Count the negatives among the gallery indices ``columns`` that precede each good pair. Returns (P,)."""
        return self._count_over_tiles(columns, _SortedBlock.count_preceding, (len(self._rows),))

    def count_preceding_negatives_by_label(
        self, columns: np.ndarray, labels: np.ndarray, label_count: int
    ) -> np.ndarray:
        """Count as ``count_preceding_negatives`` does, separately for each label.

        Args:
            columns: The gallery indices to count.
            labels: A label for each gallery item, (G,). ``labels[columns]`` must lie in ``range(label_count)``.
            label_count: The number of labels.

        Returns:
            (P, label_count).
        """
        shape = len(self._rows), label_count
        return self._count_over_tiles(columns, lambda block: block.count_preceding_by_label(labels, label_count), shape)

    def _count_over_tiles(self, columns: np.ndarray, counter: _BlockCounter, shape: tuple[int, ...]) -> np.ndarray:
        counts = np.zeros(shape, np.int64)
        for tile_columns in split_into_tiles(columns):
            counts += self._count_in_tile(tile_columns, counter)
        return counts

    def _count_in_tile(self, columns: np.ndarray, counter: _BlockCounter) -> np.ndarray:
        tile = self._distances.create_tile(columns)
        positive_rows, positive_columns = find_same_identity_pairs(self._query_pids, self._gallery_pids[columns])

        def count_in_block(rows: slice) -> np.ndarray:
            block = tile.compute_block(rows)
            in_block = slice(*np.searchsorted(positive_rows, [rows.start, rows.stop]))
            block[positive_rows[in_block] - rows.start, positive_columns[in_block]] = np.inf  # Only negatives remain.
            return counter(self._sort_block(block, tile, rows, columns))

        return np.concatenate(map_on_all_cpus(count_in_block, split_into_blocks(len(self._query_pids), len(columns))))

    def _sort_block(self, block: np.ndarray, tile: Tile, rows: slice, columns: np.ndarray) -> _SortedBlock:
        in_block = slice(*np.searchsorted(self._rows, [rows.start, rows.stop]))
        good_rows = self._rows[in_block] - rows.start
        good_distances = self._exact_distances[in_block]
        step = 2.0 ** (math.ceil(math.log2(tile.max_magnitude)) - _DISTANCE_BITS + 3)
        margin_steps = math.ceil(tile.max_error / step) + 2  # The 2 covers the quantisation of both distances.
        height, width = block.shape

        # Sort the candidates of all rows at once, as integer keys that also carry their index in the block.
        thresholds = np.full(height, -np.inf, np.float32)
        np.maximum.at(thresholds, good_rows, (good_distances + 2 * margin_steps * step).astype(np.float32))
        flat_indices = np.flatnonzero(block <= thresholds[:, None])
        row_starts = np.searchsorted(flat_indices, np.arange(height + 1) * width)
        row_offsets = np.arange(height) << _DISTANCE_BITS
        keys = (block.take(flat_indices) * np.float32(1 / step)).astype(np.int64)
        keys += np.repeat(row_offsets, np.diff(row_starts))
        keys <<= BLOCK_BITS
        keys += flat_indices
        keys.sort()

        clipped_distances = good_distances.clip(-2 * tile.max_magnitude, 2 * tile.max_magnitude)
        good_keys = (clipped_distances / step).astype(np.int64) + row_offsets[good_rows]
        lower_bounds = np.searchsorted(keys, (good_keys - margin_steps) << BLOCK_BITS)
        upper_bounds = np.searchsorted(keys, (good_keys + margin_steps + 1) << BLOCK_BITS)

        # The union of the ranges between the bounds is ambiguous. Sort it, with the good pairs, by exact distance.
        order = np.argsort(lower_bounds)
        covered_ends = np.maximum.accumulate(np.r_[0, upper_bounds[order]])[:-1]
        ambiguous_indices = concatenate_ranges(np.maximum(lower_bounds[order], covered_ends), upper_bounds[order])
        ambiguous_rows, block_columns = np.divmod(keys[ambiguous_indices] & _INDEX_MASK, width)
        ambiguous_columns = columns[block_columns]
        exact_order = argsort_pairs(
            np.r_[good_rows, ambiguous_rows],
            np.r_[self._columns[in_block], ambiguous_columns],
            np.r_[good_distances, self._distances.compute_exact(ambiguous_rows + rows.start, ambiguous_columns)],
            self._distances.tie_tolerance,
        )
        return _SortedBlock(keys, columns, row_starts[good_rows], lower_bounds, ambiguous_indices, exact_order)
