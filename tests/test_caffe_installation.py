import platform
import shlex
import subprocess

import numpy as np
import pytest
from PIL import Image

from mscan.data_prep.errors import MscanError
from mscan.tools.engines.caffe.discovery import find_caffe
from tests.layouts import write_noise_image
from tests.support import MSCAN_COMMAND, REPOSITORY_ROOT


@pytest.fixture
def run_after_mscan_env(caffe, tmp_path):
    """A function that runs Python code in ``tmp_path``, in a shell that has evaluated ``mscan env``."""
    if not caffe.is_managed:
        pytest.skip("MSCAN_CAFFE is a user's build, with its own libraries")

    def run_code(code):
        script = f'eval "$({shlex.join(MSCAN_COMMAND)} env)" && python -c {shlex.quote(code)}'
        result = subprocess.run(["sh", "-c", script], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr

    return run_code


def test_cv2_and_caffe_io_read_images(run_after_mscan_env, tmp_path):
    rgb = np.asarray(Image.open(write_noise_image(tmp_path / "image.png")))
    run_after_mscan_env(
        "import caffe, cv2, numpy\n"
        "numpy.savez('images.npz', bgr=cv2.imread('image.png'), rgb=caffe.io.load_image('image.png'))"
    )
    with np.load(tmp_path / "images.npz") as images:
        assert np.array_equal(images["bgr"], rgb[:, :, ::-1])
        np.testing.assert_allclose(images["rgb"], rgb / 255, atol=1e-6)


def test_caffe_draw_renders_a_net(run_after_mscan_env, tmp_path):
    deploy_path = REPOSITORY_ROOT / "prototxt/market1501/mscan-1/deploy.prototxt"
    run_after_mscan_env(
        "import caffe.draw; from google.protobuf import text_format\n"
        f"net = text_format.Parse(open({str(deploy_path)!r}).read(), caffe.proto.caffe_pb2.NetParameter())\n"
        "caffe.draw.draw_net_to_file(net, 'net.png')"
    )
    with Image.open(tmp_path / "net.png") as image:
        assert image.width > 1000


def test_platform_without_a_packaged_build_is_given_alternatives(monkeypatch):
    monkeypatch.delenv("MSCAN_CAFFE", raising=False)
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    with pytest.raises(MscanError, match=r"no packaged build .* aarch64; use --engine torch"):
        find_caffe()


def test_mscan_caffe_without_a_binary_is_rejected(monkeypatch, tmp_path):
    monkeypatch.setenv("MSCAN_CAFFE", str(tmp_path))
    with pytest.raises(MscanError, match="is neither the caffe binary nor a directory with bin/caffe"):
        find_caffe()
