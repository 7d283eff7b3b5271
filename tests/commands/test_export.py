import numpy as np
import pytest
from PIL import Image

from mscan.tools.api import Extractor
from tests.support import compute_relative_error, read_hdf5_dataset, run_cli


def create_onnx_session(model, output_path):
    import onnx
    import onnxruntime

    run_cli("export", model, "--out", output_path)
    onnx.checker.check_model(output_path, full_check=True)
    return onnxruntime.InferenceSession(output_path)


@pytest.mark.parametrize("model", ["body", "fusion", "part-rigid", "plus"])
def test_onnx_features_equal_caffes_for_any_batch_and_image_size(get_run, tmp_path, model):
    session = create_onnx_session(get_run(model), tmp_path / "model.onnx")
    with Extractor(get_run(model)) as extractor:
        for shape in ((3, 128, 64, 3), (1, 251, 97, 3), (2, 160, 64, 3)):
            images = np.random.RandomState(0).randint(0, 256, shape, np.uint8)
            [features] = session.run(["feature"], {"images": images})
            assert compute_relative_error(features, extractor.features(images)) < 1e-4


def test_onnx_thetas_equal_caffes(market, tmp_path):
    """It uses the shipped weights, whose thetas vary between images. A short run's stay at the priors."""
    run_cli("extract", "market1501-part", market / "query", "--out", tmp_path / "f.h5")
    expected_thetas = read_hdf5_dataset(tmp_path / "f.h5", "gallery/thetas")
    images = np.stack([np.asarray(Image.open(path)) for path in sorted((market / "query").iterdir())])
    session = create_onnx_session("market1501-part", tmp_path / "model.onnx")
    thetas = np.stack(session.run(["theta1", "theta2", "theta3"], {"images": images}), 1)
    assert np.ptp(expected_thetas, axis=0).max() > 1e-2
    np.testing.assert_allclose(thetas, expected_thetas, atol=1e-5)
