import numpy as np
import pytest
from PIL import Image

from mscan.tools.api import Extractor, MscanError
from tests.support import read_hdf5_dataset


@pytest.fixture(scope="module")
def extractor(get_run):
    with Extractor(get_run("fusion")) as fusion_extractor:
        yield fusion_extractor


@pytest.fixture(scope="module")
def image_paths(market):
    return sorted((market / "query").iterdir())[:3]


def test_features_accepts_paths_arrays_and_pil_images(extractor, image_paths, get_features):
    with Image.open(image_paths[1]) as array_source, Image.open(image_paths[2]) as pil_image:
        features = extractor.features([str(image_paths[0]), np.asarray(array_source), pil_image])
    assert np.array_equal(features, read_hdf5_dataset(get_features("fusion"), "query/features")[:3])


def test_normalised_features_have_unit_norm(extractor, image_paths):
    assert np.linalg.norm(extractor.features(image_paths[:1], normalise=True)) == pytest.approx(1)


def test_empty_list_gives_empty_arrays(extractor):
    assert extractor.features([]).shape == (0, 256)
    assert extractor.part_boxes([]).shape == (0, 3, 4)


def test_part_boxes_are_the_edges_of_theta(extractor, image_paths, get_features):
    s_x, t_x, s_y, t_y = read_hdf5_dataset(get_features("fusion"), "query/thetas")[:3].transpose(2, 0, 1)
    expected_edges = np.stack([t_x - s_x, t_y - s_y, t_x + s_x, t_y + s_y], 2)
    np.testing.assert_allclose(2 * extractor.part_boxes(image_paths) - 1, expected_edges, atol=1e-6)


def test_part_boxes_rejects_a_model_without_latent_parts(caffe, image_paths):
    with Extractor("market1501-body") as body_extractor, pytest.raises(MscanError, match="has no latent parts"):
        body_extractor.part_boxes(image_paths)


@pytest.mark.parametrize(
    ("images", "expected_message"),
    [("a.jpg", "list of images"), ([np.zeros((9, 9, 3))], "uint8"), (["missing.jpg"], "missing.jpg")],
)
def test_invalid_images_are_rejected(extractor, images, expected_message):
    with pytest.raises(MscanError, match=expected_message):
        extractor.features(images)


def test_non_finite_features_name_the_model_and_the_image(image_paths, monkeypatch):
    from mscan.tools.engines.pytorch.embedder import TorchEmbedder

    monkeypatch.setattr(TorchEmbedder, "compute_rows", lambda _, pixels: np.full((len(pixels), 128), np.nan))
    with Extractor("market1501-body", "torch") as torch_extractor, pytest.raises(MscanError) as error_info:
        torch_extractor.features(image_paths)
    assert str(error_info.value) == f"model market1501-body produced non-finite features for {image_paths[0]}"


def test_out_of_memory_is_one_line(image_paths, monkeypatch):
    import torch

    from mscan.tools.engines.pytorch.interpreter import Interpreter

    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate 2.00 GiB")

    monkeypatch.setattr(Interpreter, "forward", raise_out_of_memory)
    with Extractor("market1501-body", "torch") as torch_extractor, pytest.raises(MscanError) as error_info:
        torch_extractor.features(image_paths)
    assert "memory" in str(error_info.value)
    assert "\n" not in str(error_info.value)
