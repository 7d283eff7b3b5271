"""The Python API: features and part boxes of images, and scores of feature arrays. See docs/your-images.md.

Messages go to the logger ``mscan``; ``logging.getLogger("mscan").setLevel(logging.ERROR)`` silences them.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from mscan.data_prep.errors import MscanError
from mscan.data_prep.images import convert_to_rgb, decode_image
from mscan.layers.sampling import compute_boxes
from mscan.tools.engines.choice import Engine, require_extra
from mscan.tools.engines.embedding import create_embedder, embed_images
from mscan.tools.evaluation.distances import normalise_features
from mscan.tools.evaluation.feature_set import FeatureSet
from mscan.tools.evaluation.protocols import evaluate_retrieval
from mscan.tools.runs.models import DEFAULT_MODEL, load_model

if TYPE_CHECKING:
    from mscan.tools.engines.pytorch.module import NetModule

__all__ = ["Extractor", "MscanError", "load_module", "score"]

type ImageInput = str | os.PathLike[str] | np.ndarray | Image.Image


def _load_rgb(image: ImageInput) -> np.ndarray:
    if isinstance(image, str | os.PathLike):
        return decode_image(Path(image), str(image))
    if isinstance(image, Image.Image):
        return convert_to_rgb(image, "a PIL image")
    array = np.asarray(image)
    has_image_shape = array.size > 0 and array.ndim >= 2 and array.shape[2:] in ((), (3,), (4,))
    if array.dtype != np.uint8 or not has_image_shape:
        raise MscanError(f"an image array must be uint8 RGB of shape (H, W, 3); found {array.dtype} {array.shape}")
    return convert_to_rgb(Image.fromarray(array), "an image array")


def _is_single_image(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim < 4 and value.size > 0
    return isinstance(value, str | os.PathLike | Image.Image)


class Extractor:
    """Computes features and part boxes with a trained model.

    An image is a path, a PIL image or a uint8 RGB array (H, W, 3), of any size. Call ``close``, or use a ``with``
    block, to stop the pycaffe processes before the program exits.

    Args:
        model: A shipped model's name, a finished run directory or a ``.caffemodel``.
        engine: "caffe" or "torch".
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: "fp32", or "bf16" with the torch engine.

    Raises:
        MscanError: From any method, for an invalid model, option or image, and when the engine fails.

    Example:
        >>> with Extractor("market1501-fusion") as extractor:
        ...     features = extractor.features(["a.jpg", "b.jpg"], normalise=True)
    """

    def __init__(
        self, model: str | Path = DEFAULT_MODEL, engine: str = "caffe", device: str = "auto", precision: str = "fp32"
    ) -> None:
        self._net = load_model(model).deploy_net
        self._embedder = create_embedder(self._net, Engine(engine, device, precision))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_details: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the engine's processes and temporary files."""
        self._embedder.close()

    def _compute_outputs(self, images: Iterable[ImageInput]) -> tuple[np.ndarray, np.ndarray]:
        if _is_single_image(images):
            raise MscanError("images must be a list of images, even for one image")
        empty_batch = np.empty((0, self._embedder.row_length), np.float32)
        batches = embed_images(self._embedder, _load_rgb, list(images))
        return self._net.split_rows(np.concatenate([empty_batch, *batches]))

    def features(self, images: Iterable[ImageInput], normalise: bool = False) -> np.ndarray:
        """Compute the feature of each image.

        Args:
            images: N images.
            normalise: Whether to scale each row to unit L2 norm. The paper compares normalised features by
                Euclidean distance.

        Returns:
            float32 (N, D), where D depends on the model: 128 for body and part, 256 for fusion.
        """
        features, _ = self._compute_outputs(images)
        return normalise_features(features).astype(np.float32) if normalise else np.ascontiguousarray(features)

    def part_boxes(self, images: Iterable[ImageInput]) -> np.ndarray:
        """Locate the latent parts (section 3.2 of the paper). The model must have them, as part and fusion do.

        Args:
            images: N images.

        Returns:
            float32 (N, 3, 4): left, top, right and bottom of the lower, middle and upper part, as fractions of the
            image's width and height.
        """
        if not self._net.part_count:
            raise MscanError(f"model {self._net.model_name} has no latent parts; use a part or fusion model")
        _, thetas = self._compute_outputs(images)
        return np.stack(compute_boxes(thetas), -1)


def load_module(model: str | Path = DEFAULT_MODEL) -> NetModule:
    """Load a model as an ordinary ``torch.nn.Module``, on the CPU and in ``eval()`` mode.

    Args:
        model: A shipped model's name, a finished run directory or a ``.caffemodel``.

    Returns:
        A module that maps float BGR images (N, 3, H, W), preprocessed as (pixel - [104, 117, 123]) / 256, to
        features (N, D). It has no classifier and no dropout.

    Raises:
        MscanError: For an invalid model, or a layer that the PyTorch engine does not implement.
    """
    require_extra("torch", "load_module", "torch", "numba")
    from mscan.tools.engines.pytorch.module import NetModule

    net = load_model(model).deploy_net
    return NetModule(net.graph, net.weights, net.output_names).eval()


def _encode_identities(query_ids: Any, gallery_ids: Any) -> tuple[np.ndarray, np.ndarray]:
    """Replace string identities by integers, equal where the strings are equal."""
    names = np.concatenate([np.ravel(query_ids).astype(str), np.ravel(gallery_ids).astype(str)])
    codes = np.unique_inverse(names).inverse_indices
    query_count = np.size(query_ids)
    return codes[:query_count], codes[query_count:]


def score(
    query: ArrayLike,
    gallery: ArrayLike,
    query_ids: ArrayLike,
    gallery_ids: ArrayLike,
    query_cameras: ArrayLike | None = None,
    gallery_cameras: ArrayLike | None = None,
    rerank: bool = False,
) -> dict[str, Any]:
    """Compute CMC and mAP by Market-1501's protocol, from Euclidean distances between the L2-normalised features.

    Args:
        query: Features (Q, D).
        gallery: Features (G, D).
        query_ids: Identities (Q,): integers or strings.
        gallery_ids: Identities (G,). The integer -1 marks junk, which is ignored.
        query_cameras: Integers (Q,). Gallery rows with a query's identity and camera are ignored for that query.
        gallery_cameras: Integers (G,). Without cameras, every gallery row of a query's identity is a match.
        rerank: Whether to apply k-reciprocal re-ranking, which the paper does not use.

    Returns:
        The keys of ``single_query`` in ``mscan evaluate --json``: ``rank1``, ``rank5``, ``rank10``, ``rank20``,
        ``rank30``, ``mAP``, ``mAP_non_interpolated`` and the list ``cmc``, in percent, and the counts ``queries`` and
        ``unmatched``.

    Raises:
        MscanError: If the shapes do not agree, or a feature is non-finite or all zero.
    """
    if query_cameras is None and gallery_cameras is None:
        query_cameras, gallery_cameras = np.zeros(np.shape(query)[:1]), np.ones(np.shape(gallery)[:1])
    elif query_cameras is None or gallery_cameras is None:
        raise MscanError("pass both query_cameras and gallery_cameras, or neither")
    if np.asarray(query_ids).dtype.kind in "USO":
        query_ids, gallery_ids = _encode_identities(query_ids, gallery_ids)
    query_set = FeatureSet.from_arrays(query, query_ids, query_cameras, "query")
    gallery_set = FeatureSet.from_arrays(gallery, gallery_ids, gallery_cameras, "gallery")
    return evaluate_retrieval(query_set, gallery_set, rerank).to_percentages()
