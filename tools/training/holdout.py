"""Scores a run's snapshots on the identities that ``mscan prepare --holdout-identities`` kept out of training."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np

from mscan.data_prep import files
from mscan.data_prep.errors import MscanError
from mscan.data_prep.store import Store
from mscan.tools.engines.choice import Engine
from mscan.tools.progress import logger
from mscan.tools.runs.directory import RunDirectory
from mscan.tools.runs.log import format_holdout_line
from mscan.tools.runs.models import load_model


@dataclass(frozen=True)
class HoldoutEvaluator:
    """It reads snapshots and runs in the parent process, so it serves both engines and cannot affect training."""

    run: RunDirectory
    store: Store
    engine: Engine

    def compute_scores(self, iteration: int) -> tuple[float, float]:
        """Return rank-1 and mAP, in percent, of the snapshot at ``iteration``.

        Every held-out image is a query against all of them. Market-1501's protocol ignores the gallery images with
        the query's identity and camera, which include the query itself.
        """
        from mscan.tools.engines.embedding import create_embedder, embed_pixels
        from mscan.tools.evaluation.feature_set import FeatureSet
        from mscan.tools.evaluation.protocols import evaluate_retrieval

        holdout = self.store.open_holdout()
        net = load_model(self.run.get_snapshot_path(iteration)).deploy_net
        with closing(create_embedder(net, self.engine)) as embedder:
            batches = embed_pixels(
                embedder, lambda indices: holdout.read_pixels(np.array(indices)), range(len(holdout))
            )
            features, _ = net.split_rows(np.concatenate(list(batches)))
        images = FeatureSet.from_arrays(features, holdout.pids, holdout.cameras, "held-out")
        scores = evaluate_retrieval(images, images)
        return scores.get_percentage("rank1"), scores.get_percentage("mAP")

    def log_scores(self, iteration: int) -> str | None:
        """Append the scores to the run's log, and return that line.

        A failure, such as a GPU without memory for a second process, logs a warning and returns None, so that the
        training continues.
        """
        try:
            line = format_holdout_line(iteration, *self.compute_scores(iteration))
        except MscanError as error:
            logger.warning(f"Cannot score the held-out identities at iteration {iteration:,}: {error}")
            return None
        with files.report_write_errors(self.run.log_path), self.run.log_path.open("a", encoding="utf-8") as log_file:
            log_file.write(f"{line}\n")
        return line
