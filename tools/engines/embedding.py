"""Streams images through the embedder of either engine."""

import os
from collections.abc import Callable, Generator, Sequence
from typing import Protocol

import numpy as np

from mscan.data_prep.errors import MscanError
from mscan.data_prep.images import convert_to_pixels
from mscan.data_prep.parallel import get_cpu_count, map_in_threads
from mscan.tools.engines.choice import Engine
from mscan.tools.nets.deploy import DeployNet


class Embedder(Protocol):
    net: DeployNet
    thread_count: int  # the number of threads that should call ``compute_rows`` concurrently
    batch_size: int
    row_length: int

    def compute_rows(self, pixels: np.ndarray) -> np.ndarray:
        """Map uint8 BGR images (N, 3, H, W) to float32 rows (N, row_length)."""

    def close(self) -> None: ...


def create_embedder(net: DeployNet, engine: Engine, batch_size: int | None = None) -> Embedder:
    """Return an embedder, which the caller must close. ``batch_size`` defaults to the engine's own."""
    embedder: Embedder
    if engine.name == "torch":
        from mscan.tools.engines.pytorch.embedder import TorchEmbedder

        embedder = TorchEmbedder(net, engine.device, engine.precision, get_cpu_count())
    else:
        from mscan.tools.engines.caffe.embedder import CaffeEmbedder

        embedder = CaffeEmbedder(net, engine.device, get_cpu_count())
    embedder.batch_size = batch_size or embedder.batch_size
    return embedder


def embed_pixels[Item](
    embedder: Embedder, load_batch: Callable[[Sequence[Item]], np.ndarray], images: Sequence[Item]
) -> Generator[np.ndarray]:
    """Yield the rows of ``images`` in order, one batch at a time.

    ``load_batch`` maps a slice of ``images`` to uint8 BGR pixels (n, 3, H, W). It is called from several threads.
    """
    images_per_thread = -(-len(images) // embedder.thread_count)
    batch_size = max(1, min(embedder.batch_size, images_per_thread))

    def embed_batch(start_index: int) -> np.ndarray:
        rows = embedder.compute_rows(load_batch(images[start_index : start_index + batch_size]))
        is_finite = np.isfinite(rows).all(1)
        if not is_finite.all():
            index = start_index + int(np.argmin(is_finite))
            image_name = images[index] if isinstance(images[index], str | os.PathLike) else f"image {index}"
            raise MscanError(f"model {embedder.net.model_name} produced non-finite features for {image_name}")
        return rows

    return map_in_threads(embed_batch, range(0, len(images), batch_size), embedder.thread_count)


def embed_images[Item](
    embedder: Embedder, load_image: Callable[[Item], np.ndarray], images: Sequence[Item]
) -> Generator[np.ndarray]:
    """Like ``embed_pixels``, where ``load_image`` returns one image as uint8 RGB (H, W, 3) of any size."""
    input_size = embedder.net.input_size

    def load_batch(batch: Sequence[Item]) -> np.ndarray:
        return np.stack([convert_to_pixels(load_image(image), input_size) for image in batch])

    return embed_pixels(embedder, load_batch, images)
