"""Images without labels: a gallery that can be searched but not scored."""

from pathlib import Path

from mscan.data_prep.dataset import JUNK, Dataset, ImageSet
from mscan.data_prep.errors import MscanError
from mscan.data_prep.file_tree import FileTree
from mscan.data_prep.specs import DatasetConfig


def read_unlabelled(path: Path, config: DatasetConfig) -> Dataset:
    tree = FileTree(path)
    records = [(name, JUNK, 0) for name in tree.walk_images()]
    if not records:
        from mscan.data_prep.store import is_store  # It loads LMDB and protobuf.

        if is_store(path):
            raise MscanError(f"{path} is a prepared store; pass the dataset that it was made from")
        raise MscanError(f"{path} contains no images")
    return Dataset(config, tree, {"gallery": ImageSet.from_records(records)})
