"""Small synthetic datasets in the official layouts of CUHK03, MARS and VIPeR, with their irregularities."""

import h5py
import numpy as np
import scipy.io
from PIL import Image

from mscan.data_prep.synthetic import draw_pedestrian, sample_appearance


def write_cuhk03(directory, identity_counts=(4, 3, 2, 2, 1), split_count=2):
    """Return the RGB image of each name, for each variant. In "labeled", identity 1 of pair 3 has no first view."""
    directory.mkdir(parents=True)
    rng = np.random.RandomState(0)
    images = {"labeled": {}, "detected": {}}
    appearances_by_pair = [[sample_appearance(rng) for _ in range(count)] for count in identity_counts]
    with h5py.File(directory / "cuhk-03.mat", "w", userblock_size=512) as file:
        cells = file.create_group("#refs#")

        def create_cell(data, dtype=None):
            return cells.create_dataset(str(len(cells)), data=data, dtype=dtype).ref

        for variant in images:
            pair_cells = []
            for pair, appearances in enumerate(appearances_by_pair, 1):
                slots = np.empty((10, len(appearances)), object)
                for slot, identity_index in np.ndindex(slots.shape):
                    view = slot // 5 + 1
                    if slot % 5 >= 2 or (variant, pair, identity_index, view) == ("labeled", 3, 0, 1):
                        slots[slot, identity_index] = create_cell(np.zeros(2, np.uint64))
                        continue
                    size = rng.randint(40, 90), rng.randint(120, 260)
                    rgb = np.asarray(draw_pedestrian(appearances[identity_index], rng).resize(size))
                    images[variant][f"{pair}_{identity_index + 1:03}_{view}_{slot + 1:02}.png"] = rgb
                    slots[slot, identity_index] = create_cell(rgb.T)
                pair_cells.append(create_cell(slots, h5py.ref_dtype))
            file.create_dataset(variant, data=np.array([pair_cells], object), dtype=h5py.ref_dtype)
        test_sets = [np.array([[1, index + 1], [2, 2], [3, 1]], float) for index in range(split_count)]
        test_cells = [create_cell(test_set.T) for test_set in test_sets]
        file.create_dataset("testsets", data=np.array([test_cells], object), dtype=h5py.ref_dtype)
    for variant, images_by_name in images.items():
        _write_new_protocol(directory / f"cuhk03_new_protocol_config_{variant}.mat", sorted(images_by_name))
    return images


def _write_new_protocol(path, names):
    """Train on camera pairs 1 and 3. The first slot of every other identity is a query."""
    indices = {"train_idx": [], "query_idx": [], "gallery_idx": []}
    for index, name in enumerate(names, 1):
        subset = "train" if name[0] in "13" else "query" if name.endswith("01.png") else "gallery"
        indices[f"{subset}_idx"].append(index)
    scipy.io.savemat(path, {"filelist": np.array(names, object), **indices}, oned_as="column")


def write_mars(directory):
    """Write tracklets of 2 to 4 frames, with junk and distractors, and name lists with CR LF."""
    rng = np.random.RandomState(0)
    (directory / "info").mkdir(parents=True)
    for subset, pids, cameras in (("train", [1, 3, 5, 7], [1, 2, 3, 4]), ("test", [-1, 0, 2, 4, 6], [1, 1, 2])):
        names, table = [], []
        for pid in pids:
            appearance = sample_appearance(rng)
            pid_text = "00-1" if pid < 0 else f"{pid:04}"
            identity_directory = directory / f"bbox_{subset}" / pid_text
            identity_directory.mkdir(parents=True)
            for tracklet, camera in enumerate(cameras, 1):
                frame_count = rng.randint(2, 5)
                table.append([len(names) + 1, len(names) + frame_count, pid, camera])
                for frame in range(1, frame_count + 1):
                    names.append(f"{pid_text}C{camera}T{tracklet:04}F{frame:03}.jpg")
                    draw_pedestrian(appearance, rng).resize((128, 256)).save(identity_directory / names[-1])
        (directory / f"info/{subset}_name.txt").write_bytes("".join(f"{name}\r\n" for name in names).encode())
        scipy.io.savemat(directory / f"info/tracks_{subset}_info.mat", {f"track_{subset}_info": np.int32(table)})
    scipy.io.savemat(directory / "info/query_IDX.mat", {"query_IDX": np.uint16([[7, 9, 10, 15]])})
    return directory


def write_viper(directory, identity_count=8):
    """Write pids that start at 000 and have gaps. The angle in a file name differs between the cameras."""
    rng = np.random.RandomState(0)
    for pid in range(0, 3 * identity_count, 3):
        appearance = sample_appearance(rng)
        for camera, angle in (("cam_a", 45), ("cam_b", 180)):
            camera_directory = directory / "VIPeR" / camera
            camera_directory.mkdir(parents=True, exist_ok=True)
            draw_pedestrian(appearance, rng).resize((48, 128)).save(camera_directory / f"{pid:03}_{angle}.bmp")
    return directory


def write_identity_directories(directory, names=("Ana", "Bo b", "Chloé", "D'ar,cy", "0", "Fay"), image_count=4):
    rng = np.random.RandomState(0)
    for name in names:
        appearance = sample_appearance(rng)
        (directory / name).mkdir(parents=True)
        for index in range(image_count):
            draw_pedestrian(appearance, rng).save(directory / name / f"IMG_{index}.PNG")
    return directory


def write_noise_image(path, size=(64, 128), seed=0):
    width, height = size
    Image.fromarray(np.random.RandomState(seed).randint(0, 256, (height, width, 3), np.uint8)).save(path)
    return path
