"""Extract features with plain pycaffe, for `mscan evaluate` and `mscan search`.

Run it with Caffe's Python, which needs cv2 and h5py. mscan itself need not be installed:

    python tools/extract.py market1501-body Market-1501-v15.09.15 --out body.h5
"""

import argparse
import hashlib
import os
import re
import sys
import types
from pathlib import Path

os.environ.setdefault("GLOG_minloglevel", "2")  # Caffe otherwise logs every layer.
ROOT = Path(__file__).resolve().parents[1]
# The deploy nets name their Python layers mscan.layers.*, so make the checkout importable as ``mscan``.
sys.modules.setdefault("mscan", types.ModuleType("mscan")).__path__ = [str(ROOT)]

import cv2
import h5py
import numpy as np
from google.protobuf.message import DecodeError

from mscan.layers.forward import Net, check_deploy_net, check_weights, compute_outputs, get_input_shape, load_net
from mscan.prototxt.schema import NetParameter

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm")


def list_images(directory: Path) -> list:
    paths = [path for path in sorted(directory.rglob("*")) if path.suffix.lower() in IMAGE_SUFFIXES]
    paths = [path for path in paths if not any(name.startswith(".") for name in path.relative_to(directory).parts)]
    if not paths:
        sys.exit(f"{directory} is not a directory with images")
    return paths


def list_market_records(directory: Path) -> list:
    """Return (path, pid, camera) of each image. Junk has pid -1, and distractors have pid 0."""
    records = []
    for path in list_images(directory):
        match = re.match(r"(-1|\d+)_c(\d+)", path.name)
        if not match:
            sys.exit(f"{path} is not named like Market-1501's 0002_c1s1_000451_03.jpg")
        records.append((path, int(match[1]), int(match[2])))
    return records


def list_groups(source: Path) -> dict:
    """Return the records of each group: Market-1501's test set, or else one gallery of unlabelled images."""
    if not (source / "bounding_box_test").is_dir():
        return {"gallery": [(path, -1, 0) for path in list_images(source)]}
    groups = {"query": list_market_records(source / "query")}
    groups["gallery"] = list_market_records(source / "bounding_box_test")
    if (source / "gt_bbox").is_dir():  # It also contains the training identities, which no query pools.
        query_pids = {pid for _, pid, _ in groups["query"]}
        groups["multi_query"] = [row for row in list_market_records(source / "gt_bbox") if row[1] in query_pids]
    return groups


def load_pixels(path: Path, height: int, width: int) -> np.ndarray:
    """Return uint8 BGR (3, height, width). ``compute_outputs`` subtracts the mean and scales."""
    if re.search("[\udc80-\udcff]", str(path)):  # cv2.imread would crash.
        sys.exit(f"{path} is not a UTF-8 path; rename it, or use `mscan extract`")
    image = cv2.imread(str(path))
    if image is None:
        sys.exit(f"{path} cannot be decoded")
    data = path.read_bytes()
    if data.startswith(b"\xff\xd8") and b"\xff\xd9" not in data:  # cv2.imread pads a JPEG without its end marker.
        sys.exit(f"{path} is truncated")
    return cv2.resize(image, (width, height)).transpose(2, 0, 1)


def write_group(group: h5py.Group, net: Net, records: list, source: Path) -> None:
    paths, pids, cameras = zip(*records)
    _, height, width = get_input_shape(net)
    theta_names = [name for name in ("theta1", "theta2", "theta3") if name in net.blobs]
    features, thetas = [], []
    for index, path in enumerate(paths):
        if index % 1000 == 0:
            print(f"{group.name[1:]}: {index:,} of {len(paths):,} images", file=sys.stderr)
        pixels = load_pixels(path, height, width)[np.newaxis]
        feature, *part_thetas = compute_outputs(net, pixels, ["feature", *theta_names])
        features.append(feature[0])
        thetas.append([theta[0] for theta in part_thetas])
    group["names"] = np.array([os.fsencode(path.relative_to(source)) for path in paths])
    group["pids"], group["cameras"], group["features"] = pids, cameras, np.stack(features)
    if theta_names:
        group["thetas"] = np.array(thetas)


def write_file(path: Path, data: bytes) -> None:
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        temporary_path.write_bytes(data)
        temporary_path.replace(path)
    except OSError as error:
        temporary_path.unlink(missing_ok=True)
        sys.exit(f"cannot write {path}: {error.strerror}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a shipped model's name, a run directory, or a .caffemodel")
    parser.add_argument("source", type=Path, help="the Market-1501 directory, or any directory of images")
    parser.add_argument("--out", type=Path, required=True, help="the features file to write")
    parser.add_argument("--deploy", type=Path, help="the deploy net (default: deploy.prototxt beside the weights)")
    parser.add_argument("--gpu", type=int, help="the index of the GPU to use (default: the CPU)")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing features file")
    args = parser.parse_args()

    model = args.model if args.model.exists() else ROOT / "models" / args.model
    weights_path = model / "model.caffemodel" if model.is_dir() else model
    deploy_path = args.deploy or weights_path.with_name("deploy.prototxt")
    if not weights_path.is_file():
        sys.exit(f"{args.model} is not a shipped model, a finished run or a weights file")
    if not deploy_path.is_file():
        sys.exit(f"{deploy_path} does not exist; pass the deploy net with --deploy")
    if args.out.exists() and not (args.overwrite and h5py.is_hdf5(args.out)):
        sys.exit(f"{args.out} exists already; choose another path, or pass --overwrite to replace a features file")
    groups = list_groups(args.source)

    weights_bytes = weights_path.read_bytes()
    try:
        weights = NetParameter.FromString(weights_bytes)
        net = load_net(deploy_path, weights_path, args.gpu)
        check_weights(net, weights_path)
        check_deploy_net(deploy_path, weights_path)
    except DecodeError:
        sys.exit(f"{weights_path} is truncated, or is not a .caffemodel")
    except ValueError as error:
        sys.exit(str(error))

    args.out.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File("features", "w", driver="core", backing_store=False) as file:  # in memory
        file.attrs["protocol"] = "market1501" if "query" in groups else "images"
        file.attrs["source"] = np.bytes_(os.fsencode(args.source.absolute()))
        file.attrs["model"] = np.bytes_(os.fsencode(model.absolute()))
        file.attrs["model_sha256"] = hashlib.sha256(weights_bytes).hexdigest()
        file.attrs["architecture"] = weights.name.partition("mscan-")[2]
        file.attrs.update(format_version=1, engine="caffe", precision="fp32")
        for name, records in groups.items():
            write_group(file.create_group(name), net, records, args.source)
        file.flush()
        write_file(args.out, file.id.get_file_image())
    print(f"Wrote {args.out}.", file=sys.stderr)


if __name__ == "__main__":
    main()
