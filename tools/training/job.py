"""The job of ``mscan train``: it creates a run directory or resumes one, and trains to the last iteration."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mscan.data_prep import files
from mscan.data_prep.errors import MscanError
from mscan.data_prep.store import Store, open_store
from mscan.prototxt import nets
from mscan.prototxt.builder import NET_NAME_PREFIX
from mscan.prototxt.recipe import ARCHITECTURES, Recipe
from mscan.prototxt.schema import TRAIN
from mscan.tools.engines.choice import Engine
from mscan.tools.nets.caffe_files import Weights, encode_weights
from mscan.tools.nets.derivation import derive_from_text
from mscan.tools.nets.graph import build_graph
from mscan.tools.nets.source_text import set_field
from mscan.tools.progress import logger
from mscan.tools.runs.directory import RunDirectory
from mscan.tools.runs.models import Model, load_model
from mscan.tools.runs.settings import Settings, TrainingSegment
from mscan.tools.training import driver, run_files, start_weights
from mscan.tools.training.holdout import HoldoutEvaluator
from mscan.tools.training.user_files import UserFiles, check_solver

# A process that was just killed may hold the lock for a moment.
LOCK_TIMEOUT_SECONDS = 3
USER_MODEL = "custom"  # ``Recipe.model`` of a run from a user's solver


@dataclass(frozen=True, kw_only=True)
class TrainJob:
    model: str  # a key of ``ARCHITECTURES``, or the path of a solver
    store_path: Path
    output_path: Path
    engine: Engine = field(default_factory=Engine)
    preset: str | None = None  # a key of ``PRESETS``; by default the architecture's own
    overrides: dict[str, Any] = field(default_factory=dict, hash=False)  # fields of ``Recipe``
    weights: tuple[str, ...] = ()  # references to the models to start from
    split: int | None = None
    snapshot_interval: int | None = None

    def is_done(self) -> bool:
        return RunDirectory(self.output_path).is_finished()

    def run(self) -> None:
        """Train to the last iteration. For a finished run, only check its settings and weights."""
        run = RunDirectory(self.output_path)
        store = open_store(self.store_path, self.split)
        stored_settings = self._read_stored_settings(run)
        sources = [load_model(reference) for reference in self.weights]
        user_files = None if self.model in ARCHITECTURES else UserFiles.read_files(Path(self.model))
        if user_files:
            settings = self._build_user_settings(user_files, store, sources, stored_settings)
        else:
            settings = self._build_settings(store, sources, stored_settings)
        if stored_settings and (difference := stored_settings.describe_difference(settings)):
            raise MscanError(
                f"--out {run.path} contains a run with {difference}; use the stored value or a new directory"
            )
        requested_iterations = settings.recipe.iterations
        is_extension = bool(stored_settings) and requested_iterations > _get_longest_iterations(stored_settings)
        if run.is_finished() and not is_extension:
            load_model(run.path)
            logger.info(f"{run.path} has already finished.")
            return
        command = driver.build_engine_command(self.engine)
        was_directory = run.path.is_dir()
        if user_files and not stored_settings:
            _create_user_run(run, settings, store, sources, user_files)
        elif not stored_settings:
            self._create_built_in_run(run, settings, store, sources)
        try:
            with FileLock(run.lock_path, timeout=LOCK_TIMEOUT_SECONDS):
                if is_extension:
                    _extend_run(run, requested_iterations)
                self._update_run(run, store, settings.recipe, is_new=not stored_settings)
                self._train(run, store, command)
        except Timeout as error:
            raise MscanError(f"{run.path} is being trained by another process") from error
        except driver.StartupError as error:
            if stored_settings:
                raise
            _remove_new_run(run, was_directory)
            origin = f"{user_files.solver_path} with {user_files.net_path}" if user_files else self.model
            raise MscanError(f"cannot train {origin}: {error.cause}") from error

    def _create_built_in_run(self, run: RunDirectory, settings: Settings, store: Store, sources: list[Model]) -> None:
        weights = self._collect_start_weights(settings, store, sources)
        net_text, solver_text = run_files.generate_texts(run, settings.recipe, store, pretrained=bool(weights))
        deploy_text = derive_from_text(net_text, run.net_path, store.image_size)
        weights_bytes = encode_weights(NET_NAME_PREFIX + self.model, weights) if weights else b""
        run_files.create_run(run, settings, net_text, solver_text, deploy_text, weights_bytes)

    def _update_run(self, run: RunDirectory, store: Store, requested_recipe: Recipe, is_new: bool) -> None:
        """Apply the options that may change on resuming, and record the values of the files that will run."""
        solver = run.read_solver()
        check_solver(solver, run.solver_path)
        fields = {"snapshot": self.snapshot_interval} if self.snapshot_interval else {}
        if store.holdout_image_count and solver.test_iter and self.model in ARCHITECTURES and (is_new or fields):
            # Held-out identities are scored from snapshots, so each validation needs one.
            fields["test_interval"] = self.snapshot_interval or solver.snapshot
        run_files.set_solver_fields(run, **fields)
        run_files.update_nets(run, store)
        recipe = run_files.apply_run_values(requested_recipe, solver, run.read_net(), run.net_path)
        differing_recipe = None if recipe == requested_recipe else requested_recipe
        replace(run.read_settings(), recipe=recipe, requested_recipe=differing_recipe).write_file(run.settings_path)

    def _build_user_settings(
        self, user_files: UserFiles, store: Store, sources: list[Model], stored_settings: Settings | None
    ) -> Settings:
        if flags := [*(["recipe"] if self.preset else []), *(name for name in self.overrides if name != "iterations")]:
            flag = flags[0].replace("_", "-")
            raise MscanError(f"--{flag} applies to built-in models; edit {user_files.solver_path} or its net")
        recipe = run_files.apply_run_values(Recipe(USER_MODEL), user_files.solver, user_files.net, user_files.net_path)
        started_from = tuple(sorted(source.sha256 for source in sources))
        if stored_settings and not sources:
            started_from = stored_settings.started_from
        settings = _create_settings(replace(recipe, **self.overrides), store, started_from, bool(started_from))
        return replace(settings, source_digest=user_files.compute_digest())

    def _read_stored_settings(self, run: RunDirectory) -> Settings | None:
        if files.is_missing_or_empty(run.path):
            return None
        if not run.settings_path.is_file():
            raise MscanError(f"--out {run.path} exists and is not a run directory; choose another path")
        return run.read_settings()

    def _build_settings(self, store: Store, sources: list[Model], stored_settings: Settings | None) -> Settings:
        source_models = ARCHITECTURES[self.model].source_models
        if stored_settings and not sources:  # The run directory contains its initial weights.
            started_from = stored_settings.started_from
            fine_tuned = stored_settings.fine_tuned
            inherits_feature_norm = bool(started_from) and stored_settings.recipe.feature_norm
        elif source_models and not sources:
            placeholders = " ".join(f"{name.upper()}_RUN" for name in source_models)
            raise MscanError(f"{self.model} starts from trained weights: pass --weights {placeholders}")
        else:
            started_from = tuple(sorted(source.sha256 for source in sources))
            fine_tuned = start_weights.is_fine_tuning(self.model, sources, store)
            inherits_feature_norm = start_weights.has_feature_norm(self.model, sources)
        overrides = {"feature_norm": True, **self.overrides} if inherits_feature_norm else self.overrides
        if stored_settings and fine_tuned:  # The default step depends on the length of the first command's run.
            overrides = {"step": (stored_settings.requested_recipe or stored_settings.recipe).step, **overrides}
        recipe = Recipe.from_model(self.model, fine_tuned, self.preset, **overrides)
        return _create_settings(recipe, store, started_from, fine_tuned)

    def _collect_start_weights(self, settings: Settings, store: Store, sources: list[Model]) -> Weights:
        if not sources:
            return {}
        graph = build_graph(nets.build_training_net(settings.recipe, store.info), TRAIN)
        return start_weights.collect_start_weights(self.model, graph, sources, store)

    def _train(self, run: RunDirectory, store: Store, command: driver.EngineCommand) -> None:
        settings = run.read_settings()
        first_iteration = run.find_latest_valid_snapshot()
        max_iterations = run.read_solver().max_iter
        if not first_iteration and settings.started_from and not run.start_weights_path.is_file():
            raise MscanError(f"{run.start_weights_path} is missing; train into a new directory")
        holdout = HoldoutEvaluator(run, store, self.engine) if store.holdout_image_count else None
        if first_iteration < max_iterations:
            segment = TrainingSegment(first_iteration, self.engine.name, self.engine.precision)
            settings.add_segment(segment).write_file(run.settings_path)
            if first_iteration:
                action = f"Resuming at iteration {first_iteration:,} of"
            else:
                action = "Fine-tuning for" if settings.fine_tuned else "Training for"
            engine_description = f"{self.engine.name} in {self.engine.precision}"
            logger.info(f"{action} {max_iterations:,} iterations: {self.model} on {engine_description}.")
            driver.run_engine(run, command, first_iteration, settings.recipe.model, holdout)
        if holdout and (line := holdout.log_scores(max_iterations)):
            logger.info(line)
        run.publish_snapshot(max_iterations)
        logger.info(f"Finished: {run.weights_path}")


def _create_settings(recipe: Recipe, store: Store, started_from: tuple[str, ...], fine_tuned: bool) -> Settings:
    return Settings(
        recipe=recipe,
        dataset=store.dataset_config,
        split=store.info.split,
        fingerprint=store.fingerprint,
        started_from=started_from,
        fine_tuned=fine_tuned,
        stretches=(),
        people=store.identity_names,
    )


def _get_longest_iterations(settings: Settings | None) -> int:
    """Return the larger of the run's length and the one that its command requested."""
    return max(settings.recipe.iterations, (settings.requested_recipe or settings.recipe).iterations) if settings else 0


def _create_user_run(
    run: RunDirectory, settings: Settings, store: Store, sources: list[Model], user_files: UserFiles
) -> None:
    logger.info(f"Using the net {user_files.net_path}.")
    net_text = run_files.bind_store(user_files.net_text, user_files.net_path, store.info)
    deploy_text = derive_from_text(net_text, user_files.net_path, store.image_size)
    solver_text = set_field(user_files.get_run_solver_text(run), "max_iter", settings.recipe.iterations)
    weights = start_weights.match_layers_by_name(user_files.net, sources)
    weights_bytes = encode_weights(user_files.net.name, weights) if weights else b""
    run_files.create_run(run, settings, net_text, solver_text, deploy_text, weights_bytes)


def _extend_run(run: RunDirectory, iterations: int) -> None:
    if run.is_finished():  # Keep the model unless the snapshot that it is a copy of can be resumed.
        run.check_snapshot(run.read_settings().recipe.iterations)
    run_files.set_solver_fields(run, max_iter=iterations)
    run.weights_path.unlink(missing_ok=True)


def _remove_new_run(run: RunDirectory, keep_directory: bool) -> None:
    """Remove only the files that this command has created."""
    inputs = run.net_path, run.solver_path, run.deploy_path, run.start_weights_path
    for path in (run.settings_path, *inputs, run.log_path, run.lock_path):
        path.unlink(missing_ok=True)
    with suppress(OSError):
        run.snapshot_directory.rmdir()
        if not keep_directory:
            run.path.rmdir()
