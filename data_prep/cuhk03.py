"""CUHK03 (Li et al., CVPR 2014): its 20 splits, or the later 767/700 protocol."""

from pathlib import Path

import numpy as np

from mscan.data_prep.cuhk03_file import Cuhk03File
from mscan.data_prep.dataset import Dataset, describe_count_differences
from mscan.data_prep.errors import MscanError
from mscan.data_prep.matlab import read_variables
from mscan.data_prep.specs import DatasetConfig

PAPER_PAIR_COUNT = 3  # The first three camera pairs contain the paper's 1,360 identities.
OFFICIAL_IMAGE_COUNTS = {"labeled": 14_096, "detected": 14_097}
NEW_PROTOCOL_IMAGE_COUNTS = {
    "labeled": {"train": 7_368, "query": 1_400, "gallery": 5_328},
    "detected": {"train": 7_365, "query": 1_400, "gallery": 5_332},
}


def read_cuhk03(path: Path, config: DatasetConfig) -> Dataset:
    """Read the paper's protocol: each split tests on 100 identities and trains on the other 1,260."""
    variant = str(config.variant)
    file = Cuhk03File(path, variant)
    images, splits = file.images, file.compute_splits()
    first_excluded_pid = file.first_pids[: PAPER_PAIR_COUNT + 1][-1]
    is_tested = np.isin(images.pids, splits)
    subsets = {
        "train": images.select_rows(images.pids < first_excluded_pid),
        "query": images.select_rows(is_tested & (images.cameras == 1)),
        "gallery": images.select_rows(is_tested & (images.cameras == 2)),
    }
    counts = _collect_counts(file, variant)
    counts["splits"] = len(splits), 20
    counts["test identities in a split"] = splits.shape[1], 100
    return Dataset(config, file, subsets, describe_count_differences(config, counts), splits)


def read_new_protocol(path: Path, config: DatasetConfig) -> Dataset:
    """Read the 767/700 protocol of Zhong et al. (CVPR 2017), which the paper does not use."""
    variant = str(config.variant)
    file = Cuhk03File(path, variant)
    protocol_name = f"cuhk03_new_protocol_config_{variant}.mat"
    protocol_path = next(filter(Path.is_file, [file.path.parent / protocol_name, path / protocol_name]), None)
    if protocol_path is None:
        raise MscanError(f"the 767/700 protocol needs {protocol_name} beside {file.path}; see docs/datasets.md")
    official_counts = NEW_PROTOCOL_IMAGE_COUNTS[variant]
    with protocol_path.open("rb") as protocol_file:
        variable_names = [f"{subset}_idx" for subset in official_counts]
        file_list, *index_tables = read_variables(protocol_file, str(protocol_path), "filelist", *variable_names)

    index_by_name = {name: index for index, name in enumerate(file.images.names)}
    subsets, counts = {}, _collect_counts(file, variant)
    try:
        image_indices = np.array([index_by_name[str(np.ravel(cell)[0])] for cell in file_list.ravel()])
        for subset, index_table in zip(official_counts, index_tables, strict=True):
            list_indices = index_table.ravel().astype(int) - 1
            if (list_indices < 0).any():
                raise IndexError(f"{subset}_idx is not 1-based")
            subsets[subset] = file.images.select_rows(image_indices[list_indices])
            counts[f"{subset} images"] = len(list_indices), official_counts[subset]
    except (KeyError, ValueError, IndexError) as error:
        message = f"{protocol_path} lists an image that the {variant} set of {file.path} lacks ({error})"
        raise MscanError(message) from error
    return Dataset(config, file, subsets, describe_count_differences(config, counts))


def _collect_counts(file: Cuhk03File, variant: str) -> dict[str, tuple[int, int]]:
    return {
        f"{variant} images": (len(file.images.names), OFFICIAL_IMAGE_COUNTS[variant]),
        "identities": (file.first_pids[-1] - 1, 1_467),
    }
