"""`report.tracker=mlflow`."""

import os
import re
import time
from pathlib import PurePosixPath

from torchlogreg.errors import InputError
from torchlogreg.report.tracking import TrackedRun

# The characters that MLflow rejects in a key.
_INVALID_KEY_CHARACTER = re.compile(r"[^\w.\- ]")


class MlflowTracker:
    """Logs to MLflow's current tracking URI. Inside an active run, it logs a nested run."""

    def __init__(self) -> None:
        try:
            import mlflow
        except ImportError:
            raise InputError(
                "report.tracker=mlflow needs MLflow, which is not installed. "
                'Run pip install "torchlogreg[mlflow]", or leave the key out.'
            ) from None
        self._client, parent = mlflow.MlflowClient(), mlflow.active_run()
        self._parent_id = parent.info.run_id if parent else None
        self._experiment_id = parent.info.experiment_id if parent else self._resolve_experiment()

    def _resolve_experiment(self) -> str:
        if experiment_id := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return self._client.get_experiment(experiment_id).experiment_id
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "torchlogreg"
        experiment = self._client.get_experiment_by_name(name)
        return experiment.experiment_id if experiment else self._client.create_experiment(name)

    def log_run(self, run: TrackedRun) -> None:
        self._log_nested_run(run, self._parent_id)

    def _log_nested_run(self, run: TrackedRun, parent_id: str | None) -> None:
        from mlflow.entities import Metric, Param

        tags = {
            "mlflow.parentRunId": parent_id,
            "torchlogreg.directory": str(run.directory),
            "torchlogreg.failure": run.failure,
        }
        client, timestamp, status = self._client, int(1000 * time.time()), "FAILED"
        tags = {key: value for key, value in tags.items() if value}
        run_id = client.create_run(self._experiment_id, tags=tags, run_name=run.name).info.run_id
        try:
            series = {f"history.{name}": curve for name, curve in run.curves.items()}
            series |= {name: {0: score} for name, score in run.scores.items()}
            metrics = [
                Metric(_sanitize_key(name), value, timestamp, step)
                for name, values in series.items()
                for step, value in values.items()
            ]
            params = [Param(_sanitize_key(key), str(value)) for key, value in run.config.items()]
            client.log_batch(run_id, metrics, params)
            for name in run.artifacts:
                client.log_artifact(
                    run_id, run.directory / name, PurePosixPath(name).parent.name or None
                )
            for child in run.children:
                self._log_nested_run(child, run_id)
            status = "FAILED" if run.failure else "FINISHED"
        finally:
            client.set_terminated(run_id, status)


def _sanitize_key(key: str) -> str:
    return _INVALID_KEY_CHARACTER.sub("_", key)
