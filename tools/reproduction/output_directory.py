"""The layout of ``reproduce --out``: stores, runs, features files, and the record of the datasets behind them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mscan.data_prep.dataset import Dataset
from mscan.data_prep.errors import MscanError
from mscan.data_prep.json_files import read_json, write_json
from mscan.tools.engines.choice import Engine
from mscan.tools.evaluation.paper import PaperDataset
from mscan.tools.runs.directory import RunDirectory

_DATASET_RECORD_FILE = "datasets.json"


def format_directory_name(dataset: PaperDataset, model: str | None = None) -> str:
    """Return a name such as "cuhk03-labeled" for a store, or "market1501-body" for a run or a shipped model."""
    return "-".join(filter(None, (dataset.name, dataset.variant, model)))


@dataclass(frozen=True)
class OutputDirectory:
    path: Path

    def get_store_path(self, dataset: PaperDataset) -> Path:
        return self.path / "stores" / format_directory_name(dataset)

    def find_run_path(self, dataset: PaperDataset, model: str, split: int | None, seed: int, first_seed: int) -> Path:
        """Return the directory of a run.

        The name without a seed suffix belongs to the seed already stored there, or else to ``first_seed``. A later
        command therefore reuses a run whichever seeds it lists, in whichever order.
        """
        name = format_directory_name(dataset, model) + (f"-split{split:02}" if split else "")
        unsuffixed_run = RunDirectory(self.path / "runs" / name)
        suffixed_path = self.path / "runs" / f"{name}-seed{seed}"
        unsuffixed_seed = unsuffixed_run.read_settings().recipe.seed if unsuffixed_run.is_run() else first_seed
        return unsuffixed_run.path if seed == unsuffixed_seed and not suffixed_path.exists() else suffixed_path

    def get_features_path(self, model_name: str, other_dataset: PaperDataset | None, engine: Engine) -> Path:
        """Return the path of a model's features. ``other_dataset`` is None if it is tested on its own dataset."""
        dataset_suffix = f"-on-{format_directory_name(other_dataset)}" if other_dataset else ""
        precision_suffix = "" if engine.precision == Engine.precision else f"-{engine.precision}"
        return self.path / "features" / f"{model_name}{dataset_suffix}.{engine.name}{precision_suffix}.h5"

    def record_datasets(self, datasets: Mapping[PaperDataset, Dataset]) -> None:
        """Store each dataset's digest. Finished jobs are reused, so reject a dataset whose stored digest differs."""
        record_path = self.path / _DATASET_RECORD_FILE
        stored_digests = read_json(record_path, dict[str, str]) if record_path.is_file() else {}
        for paper_dataset, dataset in datasets.items():
            name = format_directory_name(paper_dataset)
            digest = dataset.compute_digest()
            if stored_digests.setdefault(name, digest) != digest:
                raise MscanError(f"--out {self.path} was used with a {name} that has other images; use a new directory")
        write_json(record_path, stored_digests)
