"""Scores the output of an extraction, and describes how its model was trained."""

from dataclasses import asdict, dataclass

from mscan.prototxt.recipe import Recipe
from mscan.prototxt.schema import TEST
from mscan.tools.evaluation.features_file import FeaturesFile
from mscan.tools.evaluation.protocols import EvaluationConfig, evaluate_file
from mscan.tools.evaluation.scores import Scores
from mscan.tools.extraction.job import ExtractJob
from mscan.tools.nets.cost import Cost, compute_cost
from mscan.tools.nets.graph import load_graph
from mscan.tools.runs.models import locate_model
from mscan.tools.runs.settings import Settings


@dataclass(frozen=True)
class Measurement:
    """The scores of one features file under one metric."""

    scores: dict[str, Scores]  # by query mode
    method: str  # how the model was trained and the features were extracted
    notes: tuple[str, ...]
    seed: int  # of the training
    cost: Cost


def _describe_training(settings: Settings) -> str:
    """Return the iteration count, the engines, and any other non-default field of the recipe except the seed."""
    recipe = settings.recipe
    default_recipe = Recipe.from_model(
        recipe.model, settings.fine_tuned, iterations=recipe.iterations, seed=recipe.seed
    )
    default_fields = asdict(default_recipe)
    changes = [f"{name}={value}" for name, value in asdict(recipe).items() if value != default_fields[name]]
    description = f"{recipe.iterations:,} iterations on {settings.describe_engines()}"
    return f"{description} ({', '.join(changes)})" if changes else description


def measure_extraction(job: ExtractJob, metric: str = "euclidean") -> Measurement:
    """Score the features file of the finished ``job``, whose model is a run or a shipped model."""
    with FeaturesFile(job.output_path) as file:
        scores = evaluate_file(file, EvaluationConfig(metric))
    attributes = file.attributes
    notes = [attributes.notes] if attributes.notes else []
    if unmatched_count := scores["single_query"].unmatched_count:
        notes.append(f"{unmatched_count} queries of {job.output_path.name} have no match")
    run = locate_model(job.model).run
    settings = run.read_settings()
    method = f"{_describe_training(settings)}, features by {attributes.engine} {attributes.precision}"
    cost = compute_cost(load_graph(run.deploy_path, TEST))
    return Measurement(scores, method, tuple(notes), settings.recipe.seed, cost)
