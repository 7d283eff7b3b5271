"""The table of supported datasets. Argument parsers import it, so it needs only the standard library."""

from dataclasses import dataclass

UNLABELLED = "images"
USER_DATASET = "folder"
VARIANTS = ("labeled", "detected")  # CUHK03's two sets of boxes


@dataclass(frozen=True, kw_only=True)
class DatasetSpec:
    """The properties of a dataset that do not depend on its files."""

    name: str
    title: str
    reader: str  # "module:function" in data_prep, imported on use
    marker_directories: tuple[str, ...] = ()  # Any of them identifies the layout.
    default_variant: str | None = None  # None if the dataset has no variants
    shares_images_with: str | None = None  # the dataset of which this is another protocol
    is_labelled: bool = True
    is_user_defined: bool = False
    is_single_shot: bool = False  # scored by single-shot CMC over splits, not by retrieval
    scores_swapped_views: bool = False
    has_tracklets: bool = False
    has_seeded_splits: bool = False  # The splits are drawn from the seed, not published.
    paper_split_count: int | None = None  # how many trained splits the paper's figures average
    min_images_for_validation: int = 2  # An identity with this many images gives one to validation.

    @property
    def image_collection(self) -> str:
        """A key that is equal for datasets with the same images."""
        return self.shares_images_with or self.name


_SPECS = (
    DatasetSpec(
        name="market1501",
        title="Market-1501",
        reader="market1501:read_market1501",
        marker_directories=("bounding_box_train", "bounding_box_test"),
    ),
    DatasetSpec(
        name="cuhk03",
        title="CUHK03",
        reader="cuhk03:read_cuhk03",
        default_variant="detected",
        is_single_shot=True,
        paper_split_count=20,
    ),
    DatasetSpec(
        name="cuhk03-np",
        title="CUHK03",
        reader="cuhk03:read_new_protocol",
        default_variant="detected",
        shares_images_with="cuhk03",
    ),
    DatasetSpec(
        name="mars",
        title="MARS",
        reader="mars:read_mars",
        marker_directories=("bbox_train", "bbox_test"),
        has_tracklets=True,
    ),
    DatasetSpec(
        name="viper",
        title="VIPeR",
        reader="viper:read_viper",
        marker_directories=("cam_a", "cam_b"),
        is_single_shot=True,
        scores_swapped_views=True,
        has_seeded_splits=True,
        paper_split_count=3,
        min_images_for_validation=3,
    ),
    DatasetSpec(
        name=USER_DATASET,
        title="a directory of identities",
        reader="user_dataset:read_user_dataset",
        is_user_defined=True,
        min_images_for_validation=3,
    ),
    DatasetSpec(name=UNLABELLED, title="unlabelled images", reader="unlabelled:read_unlabelled", is_labelled=False),
)
DATASET_SPECS = {spec.name: spec for spec in _SPECS}
LABELLED_DATASET_NAMES = tuple(spec.name for spec in _SPECS if spec.is_labelled)


@dataclass(frozen=True)
class DatasetConfig:
    """A dataset, and all that determines its images and splits. Field names are keys of stored JSON files."""

    name: str
    variant: str | None = None  # one of VARIANTS
    seed: int = 1
    listing: str | None = None  # of a user's dataset: the digest of its file names, by which a run recognises it

    def __post_init__(self) -> None:
        if self.name not in DATASET_SPECS:
            raise ValueError(f"unknown dataset {self.name!r}; expected one of {', '.join(DATASET_SPECS)}")

    @property
    def spec(self) -> DatasetSpec:
        return DATASET_SPECS[self.name]

    @property
    def label(self) -> str:
        """The name and the variant, as in ``cuhk03-detected``."""
        return f"{self.name}-{self.variant}" if self.variant else self.name
