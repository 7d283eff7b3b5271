"""A map over threads, with ordered results and bounded memory."""

import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use."""
    return os.process_cpu_count() or 1


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Generator[Result]:
    """Yield ``function(item)`` in order, at most ``2 * thread_count`` items ahead. Closing it cancels the rest."""
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(function, items, buffersize=2 * thread_count)
