"""The paper's constants, and the settings that a training run may vary. docs/paper.md gives the source of each."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

# Section 4.2, "Data Preprocessing".
INPUT_HEIGHT, INPUT_WIDTH = 160, 64
MEAN_BGR = (104, 117, 123)
PIXEL_SCALE = 1 / 256

# Table 1 and section 3.3.
FILTER_COUNT = 32
MSCAN_KERNEL_SIZES = (5, 3, 3, 3, 3)
FC_BODY_SIZE, FC_LOC_SIZE, FC_EACH_PART_SIZE, FC_PART_SIZE = 128, 128, 64, 128

# Section 3.2.
PART_HEIGHT, PART_WIDTH = 96, 64
PRIOR_CENTERS = ((0.0, 0.6), (0.0, 0.0), (0.0, -0.6))  # (C_x, C_y) of the lower, middle and upper body
ALPHA, BETA, GAMMA = 0.5, 0.1, 1.0  # Eq. 2, 3 and 4
LAMBDA = 0.1  # Eq. 7. Both xi of Eq. 5 are 1.
INITIAL_SCALES = (0.9, 0.4)  # (s_x, s_y) of the parts before training
THETA_WEIGHT_STD = 0.001
RIGID_TOPS = (0, 32, 64)  # First rows of the three rigid parts of Table 8.

# Section 4.2, "Optimization".
MOMENTUM, RATE_DROP_FACTOR = 0.9, 0.1
BIAS_LR_MULT = 2
LOCALISATION_LR_MULT, LOCALISATION_DROPOUT = 0.01, 0.5

# The paper gives no schedule for fine-tuning.
FINE_TUNING_DEFAULTS: dict[str, Any] = {"iterations": 1_000, "rate": 0.001, "step": 800}

# Overrides of ``Recipe``, selected by --recipe. "strong" is not from the paper.
PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "strong": {
        "iterations": 10_000,
        "rate": 0.025,
        "rate_policy": "linear",
        "weight_decay": 0.004,
        "dropout": 0.0,
        "shift": 0.1,
        "zoom": 0.1,
        "erase": 0.5,
        "jitter": 0.15,
        "label_smoothing": 0.1,
        "feature_norm": True,
        "statistics_window": 100,
    },
}


@dataclass(frozen=True)
class Architecture:
    """The branches of a model, and how its training starts."""

    has_body: bool = False
    parts: str = ""  # "", "latent" or "rigid"
    dilation_count: int = 3  # the k of MSCAN-k
    has_localisation_loss: bool = True  # whether L_loc is part of the loss
    source_models: tuple[str, ...] = ()  # the trained models whose weights it starts from
    is_from_paper: bool = True
    preset: str = "paper"  # the default key of PRESETS
    defaults: dict[str, Any] = field(default_factory=dict)  # overrides of ``Recipe``, applied after the preset


ARCHITECTURES = {
    "body": Architecture(has_body=True),
    "part": Architecture(parts="latent"),
    # The rate is that of the author's solver.
    "fusion": Architecture(has_body=True, parts="latent", source_models=("body", "part"), defaults={"rate": 0.001}),
    "mscan-1": Architecture(has_body=True, dilation_count=1),  # Table 7
    "mscan-2": Architecture(has_body=True, dilation_count=2),
    "mscan-4": Architecture(has_body=True, dilation_count=4),
    "part-rigid": Architecture(parts="rigid"),  # Table 8
    "part-noloc": Architecture(parts="latent", has_localisation_loss=False),  # Table 9
    "plus": Architecture(is_from_paper=False, preset="strong", defaults={"iterations": 40_000}),  # prototxt/plus.py
}


@dataclass(frozen=True)
class Recipe:
    """How a model is trained. The defaults are the paper's. Field names are keys of settings.json, and flags."""

    model: str
    iterations: int = 50_000
    rate: float = 0.01
    step: int = 10_000
    batch_size: int = 64
    dropout: float = 0.7
    inside_weight: float = LAMBDA
    theta_start: str = "priors"  # or "zero"
    seed: int = 1
    weight_decay: float = 0.005
    rate_policy: str = "step"  # or "linear": to 0 at the last iteration
    shift: float = 0.0  # These four are described in layers/augmentation.py.
    zoom: float = 0.0
    erase: float = 0.0
    jitter: float = 0.0
    label_smoothing: float = 0.0
    feature_norm: bool = False  # BatchNorm between the feature and a classifier without bias
    statistics_window: int = 1_000  # iterations that BatchNorm's statistics average; 1,000 is Caffe's default

    @classmethod
    def from_model(cls, model: str, fine_tuned: bool = False, preset: str | None = None, **overrides: Any) -> Recipe:
        """Return the default recipe of ``model`` under ``preset`` (default: the model's own), with ``overrides``."""
        architecture = ARCHITECTURES[model]
        fields = {**PRESETS[preset or architecture.preset], **architecture.defaults}
        if fine_tuned:
            fields.update(FINE_TUNING_DEFAULTS)
            # The rate drops at the same fraction of a run of any length.
            iterations = overrides.get("iterations", fields["iterations"])
            fields["step"] = max(1, fields["step"] * iterations // fields["iterations"])
        fields.update(overrides)
        return cls(model, **fields)


@dataclass(frozen=True)
class StoreInfo:
    """What a net needs to know of a prepared store. The defaults are Market-1501's."""

    path: str = "data/market1501"
    class_count: int = 751
    validation_image_count: int = 751
    split: int | None = None
