"""``python -m mscan.prototxt`` rewrites the checked-in Market-1501 nets and solvers."""

from __future__ import annotations

from pathlib import Path

from mscan.prototxt import nets
from mscan.prototxt.recipe import ARCHITECTURES, Recipe, StoreInfo
from mscan.prototxt.solvers import build_solver
from mscan.prototxt.text import render_prototxt

HEADER = "# Written by `python -m mscan.prototxt` from prototxt/nets.py. Paths start at the repository's root.\n"


def render_checked_in_files() -> dict[Path, str]:
    """Return the text of each checked-in file."""
    texts = {}
    store = StoreInfo()
    for model, architecture in ARCHITECTURES.items():
        recipe = Recipe.from_model(model)
        directory = f"market1501/{model}"
        messages = {
            "train_val": nets.build_training_net(recipe, store, pretrained=bool(architecture.source_models)),
            "deploy": nets.build_deploy_net(recipe),
            # Caffe does not create the snapshot directory; `mscan prepare` has created data/.
            "solver": build_solver(recipe, store, f"prototxt/{directory}/train_val.prototxt", f"data/{model}"),
        }
        for name, message in messages.items():
            texts[Path(__file__).parent / directory / f"{name}.prototxt"] = HEADER + render_prototxt(message)
    return texts


if __name__ == "__main__":
    for path, text in render_checked_in_files().items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
