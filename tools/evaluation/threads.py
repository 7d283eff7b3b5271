"""Splits NumPy work into chunks, and runs them on one thread per CPU."""

from collections.abc import Callable, Sequence

from threadpoolctl import threadpool_limits

from mscan.data_prep.parallel import get_cpu_count, map_in_threads

_MAX_THREAD_COUNT = 8  # Each thread holds one distance block, so this bounds memory.


def map_on_all_cpus[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return ``function(item)`` for each item, in order.

    BLAS is limited to one thread per item, so that the passes between matrix products run in parallel too.
    """
    if len(items) == 1:
        return [function(items[0])]
    with threadpool_limits(1, "blas"):
        return list(map_in_threads(function, items, min(get_cpu_count(), _MAX_THREAD_COUNT)))


def split_range(length: int, chunk_size: int) -> list[slice]:
    """Split ``range(length)`` into consecutive slices of at most ``chunk_size`` elements."""
    return [slice(start, min(start + chunk_size, length)) for start in range(0, length, chunk_size)]
