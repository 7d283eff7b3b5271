"""Finds the nearest gallery images of query images."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from mscan.data_prep.dataset import Dataset
from mscan.data_prep.datasets import read_dataset
from mscan.data_prep.errors import MscanError
from mscan.data_prep.images import IMAGE_SUFFIXES, decode_image
from mscan.data_prep.specs import UNLABELLED, DatasetConfig
from mscan.tools.engines.choice import Engine
from mscan.tools.engines.embedding import create_embedder, embed_images
from mscan.tools.evaluation.distances import QuadraticDistances
from mscan.tools.evaluation.features_file import FeaturesFile
from mscan.tools.evaluation.neighbours import find_nearest_neighbours
from mscan.tools.progress import Progress
from mscan.tools.runs.models import DEFAULT_MODEL, Model, load_model, model_exists
from mscan.tools.search import DEFAULT_DIRECTORY_MODEL
from mscan.tools.search.origin import ImageOrigin

type _ImageList = tuple[Callable[[Any], np.ndarray], Sequence[Any]]  # a loader, and the items that it loads


class Match(NamedTuple):
    name: str  # relative to the gallery's origin
    distance: float  # Euclidean, between L2-normalised features


@dataclass(frozen=True)
class SearchResult:
    query_paths: list[Path]
    matches: list[list[Match]]  # for each query, nearest first
    origin: ImageOrigin
    model_name: str


def load_query_image(path: Path) -> np.ndarray:
    return decode_image(path, str(path))


def list_query_images(paths: Sequence[Path]) -> list[Path]:
    """Replace each directory in ``paths`` by its images."""
    image_paths = []
    for path in paths:
        if path.is_dir():
            image_paths += [path / name for name in _read_images(path).subsets["gallery"].names]
        else:
            image_paths.append(path)
    return image_paths


def search_gallery(
    query_paths: list[Path], gallery_path: Path, model_reference: str | None, engine: Engine, match_count: int
) -> SearchResult:
    """Rank a gallery for each query image.

    Args:
        query_paths: Image files.
        gallery_path: A directory or zip of images, or a features file.
        model_reference: A model's name or path. None selects the model that made the features file, or
            ``DEFAULT_DIRECTORY_MODEL`` for images.
        engine: Computes the features of the images.
        match_count: The maximum number of matches for each query.
    """
    if gallery_path.is_file():
        suffix = gallery_path.suffix.lower()
        if suffix in IMAGE_SUFFIXES:
            raise MscanError(
                f"{gallery_path} is an image; the last argument is the gallery, a directory or a features file"
            )
        if suffix in (".h5", ".hdf5") or h5py.is_hdf5(gallery_path):
            return _search_features_file(query_paths, gallery_path, model_reference, engine, match_count)
    return _search_images(query_paths, gallery_path, model_reference, engine, match_count)


def _read_images(path: Path) -> Dataset:
    return read_dataset(path, DatasetConfig(UNLABELLED))


def _search_images(
    query_paths: list[Path], gallery_path: Path, model_reference: str | None, engine: Engine, match_count: int
) -> SearchResult:
    dataset = _read_images(gallery_path)
    names = dataset.subsets["gallery"].names
    model = load_model(model_reference or DEFAULT_DIRECTORY_MODEL)
    image_lists: list[_ImageList] = [(load_query_image, query_paths), (dataset.source.load_image, names)]
    query, gallery = _compute_features(model, engine, image_lists)
    matches = _find_matches(query, gallery, match_count, lambda indices: [names[index] for index in indices])
    return SearchResult(query_paths, matches, ImageOrigin(gallery_path), model.name)


def _search_features_file(
    query_paths: list[Path], gallery_path: Path, model_reference: str | None, engine: Engine, match_count: int
) -> SearchResult:
    with FeaturesFile(gallery_path) as file, ThreadPoolExecutor(1) as executor:
        model = _load_gallery_model(file, model_reference)
        gallery_future = executor.submit(file.read_feature_set, "gallery")  # overlaps with the engine's start-up
        (query,) = _compute_features(model, engine, [(load_query_image, query_paths)])
        gallery = gallery_future.result().features
        if gallery.shape[1] != query.shape[1]:
            raise MscanError(
                f"{gallery_path} has features of length {gallery.shape[1]}, "
                f"but model {model.name} computes length {query.shape[1]}"
            )
        matches = _find_matches(query, gallery, match_count, lambda indices: file.read_names("gallery", indices))
    return SearchResult(query_paths, matches, ImageOrigin.from_attributes(file.attributes), model.name)


def _load_gallery_model(file: FeaturesFile, model_reference: str | None) -> Model:
    """Load the model that made ``file``. The features of two models are not comparable, even at equal length."""
    recorded_model = file.attributes.model or DEFAULT_MODEL
    if model_reference is None and not model_exists(recorded_model):
        raise MscanError(
            f"{file.path}: attribute model={recorded_model} does not exist; pass the model's path with --model"
        )
    model = load_model(model_reference or recorded_model)
    if file.attributes.model_sha256 is not None and not file.attributes.is_made_by(model.sha256):
        raise MscanError(
            f"{file.path} was computed with other weights (model={recorded_model}) than those in "
            f"{model.weights_path}; pass that model with --model, or extract the gallery again"
        )
    return model


def _compute_features(model: Model, engine: Engine, image_lists: Sequence[_ImageList]) -> list[np.ndarray]:
    """Return the (N, D) features of each list of images."""
    image_count = sum(len(images) for _, images in image_lists)
    features = []
    with closing(create_embedder(model.deploy_net, engine)) as embedder, Progress("search", image_count) as progress:
        for load_image, images in image_lists:
            batches = []
            for rows in embed_images(embedder, load_image, images):
                batches.append(model.deploy_net.split_rows(rows)[0])
                progress.advance(len(rows))
            features.append(np.concatenate(batches))
    return features


def _find_matches(
    query: np.ndarray, gallery: np.ndarray, match_count: int, read_names: Callable[[np.ndarray], list[str]]
) -> list[list[Match]]:
    neighbours = find_nearest_neighbours(QuadraticDistances(query, gallery), match_count)
    names = read_names(neighbours.indices.ravel())
    distances = np.sqrt(neighbours.distances).ravel().tolist()
    all_matches = map(Match, names, distances, strict=True)
    return [list(matches) for matches in batched(all_matches, neighbours.indices.shape[1], strict=True)]
