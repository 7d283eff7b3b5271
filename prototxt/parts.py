"""The crops of the part branch: latent parts (section 3.2) and rigid parts (Table 8)."""

from __future__ import annotations

from mscan.prototxt import recipe as paper
from mscan.prototxt.builder import NetBuilder


def add_latent_parts(builder: NetBuilder) -> list[str]:
    """Add one localisation network, and a theta and a crop for each part. Return the crops."""
    lr_mult = paper.LOCALISATION_LR_MULT
    maps = builder.add_mscan("loc", "data", lr_mult)
    shared = builder.add_inner_product("fc_loc", maps, paper.FC_LOC_SIZE, lr_mult)
    builder.add_dropout("fc_loc_drop", shared, paper.LOCALISATION_DROPOUT)
    crop_size = {"height": paper.PART_HEIGHT, "width": paper.PART_WIDTH}
    crops = []
    for part, center in enumerate(paper.PRIOR_CENTERS, 1):
        theta = _add_theta(builder, part, shared, center)
        crops.append(
            builder.add_python_layer(f"crop{part}", "affine_sampler.AffineSampler", ["data", theta], crop_size)
        )
        if builder.training and builder.architecture.has_localisation_loss:
            _add_constraints(builder, part, theta, center)
    return crops


def _add_theta(builder: NetBuilder, part: int, bottom: str, center: tuple[float, float]) -> str:
    """Add the 4-dimension FC layer that predicts (s_x, t_x, s_y, t_y)."""
    lr_mult = paper.LOCALISATION_LR_MULT
    filler = {"type": "gaussian", "std": paper.THETA_WEIGHT_STD}
    product = builder.add_inner_product(f"fc_theta{part}", bottom, 4, lr_mult, filler=filler, has_bias=False)
    scale_x, scale_y = paper.INITIAL_SCALES
    center_x, center_y = center
    initial_bias = [scale_x, center_x, scale_y, center_y] if builder.recipe.theta_start == "priors" else [0.0] * 4
    param = builder.get_param_specs(lr_mult)[1:]
    parameters = {"start": initial_bias}
    return builder.add_python_layer(f"theta{part}", "theta_bias.ThetaBias", [product], parameters, param=param)


def _add_constraints(builder: NetBuilder, part: int, theta: str, center: tuple[float, float]) -> None:
    """Add Eq. 2-5, weighted as in Eq. 7."""
    constraints = (
        ("cen", "center_loss.CenterLoss", {"center": center, "alpha": paper.ALPHA}, paper.LAMBDA),
        ("pos", "positive_scale_loss.PositiveScaleLoss", {"beta": paper.BETA}, paper.LAMBDA),
        ("in", "inside_loss.InsideLoss", {"gamma": paper.GAMMA}, builder.recipe.inside_weight),
    )
    for name, class_path, parameters, loss_weight in constraints:
        if loss_weight:  # With loss_weight 0, Caffe can leak stale diffs into the gradient.
            builder.add_python_layer(f"loss_{name}{part}", class_path, [theta], parameters, loss_weight=[loss_weight])


def add_rigid_parts(builder: NetBuilder) -> list[str]:
    """Add three overlapping stripes, concatenated from the bands between their edges. Return the crops."""
    edges = sorted({row for top in paper.RIGID_TOPS for row in (top, top + paper.PART_HEIGHT)})
    bands = {row: f"rows{row}" for row in edges[:-1]}
    slice_param = {"axis": 2, "slice_point": edges[1:-1]}
    builder.add_layer("bands", "Slice", ["data"], list(bands.values()), slice_param=slice_param)
    crops = []
    for part, top in enumerate(paper.RIGID_TOPS, 1):
        stripe = [band for row, band in bands.items() if top <= row < top + paper.PART_HEIGHT]
        crops.append(builder.add_layer(f"crop{part}", "Concat", stripe, concat_param={"axis": 2}))
    return crops
