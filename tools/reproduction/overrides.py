"""Resolves recipe options, each of which applies to all models, to one model, or to fine-tuning."""

from dataclasses import dataclass, field
from typing import Any

from mscan.prototxt.recipe import FINE_TUNING_DEFAULTS, Recipe

ALL_MODELS_SCOPE = ""
FINE_TUNING_SCOPE = "viper"


@dataclass
class RecipeOverrides:
    """A scope is ``ALL_MODELS_SCOPE``, a model's name or ``FINE_TUNING_SCOPE``. The narrowest scope has precedence."""

    fields_by_scope: dict[str, dict[str, Any]] = field(default_factory=dict)  # fields of ``Recipe``, except the seed
    seeds_by_scope: dict[str, list[int]] = field(default_factory=dict)

    def set_field(self, scope: str, name: str, value: Any) -> None:
        self.fields_by_scope.setdefault(scope, {})[name] = value

    def add_seed(self, scope: str, seed: int) -> None:
        seeds = self.seeds_by_scope.setdefault(scope, [])
        if seed not in seeds:
            seeds.append(seed)

    def get_fields(self, model: str, is_fine_tuned: bool = False) -> dict[str, Any]:
        """Return the fields that override the default recipe of ``model``."""
        fields = self.fields_by_scope.get(ALL_MODELS_SCOPE, {}) | self.fields_by_scope.get(model, {})
        if not is_fine_tuned:
            return fields
        # Options for training from scratch do not suit fine-tuning, except the batch size and a shorter run.
        requested_iterations = fields.get("iterations", Recipe.iterations)
        inherited_fields = {"iterations": min(requested_iterations, FINE_TUNING_DEFAULTS["iterations"])}
        if "batch_size" in fields:
            inherited_fields["batch_size"] = fields["batch_size"]
        return FINE_TUNING_DEFAULTS | inherited_fields | self.fields_by_scope.get(FINE_TUNING_SCOPE, {})

    def get_seeds(self, model: str, is_fine_tuned: bool = False) -> list[int]:
        scopes = [FINE_TUNING_SCOPE] if is_fine_tuned else []
        for scope in (*scopes, model, ALL_MODELS_SCOPE):
            if scope in self.seeds_by_scope:
                return self.seeds_by_scope[scope]
        return [Recipe.seed]

    def select_source_seed(self, source_model: str, seed: int) -> int:
        """Return the seed of the ``source_model`` run from which a run with ``seed`` starts."""
        source_seeds = self.get_seeds(source_model)
        return seed if seed in source_seeds else source_seeds[0]
