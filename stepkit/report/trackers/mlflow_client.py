"""Sends a run to MLflow."""

import io
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from stepkit.base.extras import import_extra
from stepkit.report.trackers.messages import Opening, Point
from stepkit.report.trackers.names import Renamer, as_key, as_picture_name
from stepkit.report.trackers.turns import taking_turns

_ID, _STATUS, _SAMPLES_THROUGH = "stepkit.id", "stepkit.status", "stepkit.samples_through"
_STATES = {"finished": "FINISHED", "stopped": "FINISHED", "diverged": "FAILED", "failed": "FAILED"}
_CUT_SHORT = "KILLED"
_DEFAULT_EXPERIMENT = "0"
_LONGEST_VALUE = 6000
# MLflow would try for minutes before it says anything. The sender does the trying.
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}


class MlflowClient:
    def __init__(self, opening: Opening) -> None:
        for name, value in _IMPATIENT.items():
            os.environ.setdefault(name, value)
        mlflow = import_extra("mlflow", "mlflow", "--log mlflow")
        with taking_turns(mlflow.get_tracking_uri()):  # Two that make the tables of a new database would break it.
            self._entities, self._client = mlflow.entities, mlflow.MlflowClient()
        self._metric_names, self._picture_names = Renamer(as_key), Renamer(as_picture_name)
        run = self._run_for(opening)
        self._id = run.info.run_id
        self._send_settings(opening.settings, run.data)
        self._client.update_run(self._id, status="RUNNING")
        self._known = self._history_of(run.data.metrics)
        self._samples_through = int(run.data.tags.get(_SAMPLES_THROUGH, -1))
        self.address = _address(mlflow.get_tracking_uri(), run.info)

    def send(self, points: Sequence[Point]) -> None:
        """The values go first, since the pictures have a store of their own, which may be the one that fails."""
        metrics = [
            self._entities.Metric(name, value, int(point.time * 1000), point.iteration)
            for point in points
            for name, value in self._metric_names(point.values).items()
            if self._known.get((name, point.iteration)) != _roughly(value)
        ]
        if metrics:
            self._client.log_batch(self._id, metrics=metrics, synchronous=True)
            self._known |= {(each.key, each.step): _roughly(each.value) for each in metrics}
        for point in points:
            if point.samples and point.iteration > self._samples_through:
                self._send_samples(point)

    def end(self, status: str) -> None:
        self._client.set_tag(self._id, _STATUS, status, synchronous=True)
        self._client.set_terminated(self._id, _STATES.get(status, _CUT_SHORT))

    def _run_for(self, opening: Opening) -> Any:
        experiment = self._experiment()
        found = self._client.search_runs([experiment], f"tags.`{_ID}` = '{opening.id}'", max_results=1)
        return found[0] if found else self._client.create_run(experiment, tags={_ID: opening.id}, run_name=opening.name)

    def _experiment(self) -> str:
        """The id comes first, since that is what `mlflow.set_experiment` sets."""
        if chosen := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return chosen
        if not (name := os.environ.get("MLFLOW_EXPERIMENT_NAME")):
            return _DEFAULT_EXPERIMENT
        found = self._client.get_experiment_by_name(name)
        return self._client.create_experiment(name) if found is None else found.experiment_id

    def _send_settings(self, settings: dict[str, Any], stored: Any) -> None:
        """A parameter cannot change, so a later value becomes a tag."""
        texts = Renamer(as_key)(dict(_flattened(settings)))
        new = [self._entities.Param(name, text) for name, text in texts.items() if name not in stored.params]
        tags = {_STATUS: "running"} | {
            f"changed.{name}": text
            for name, text in texts.items()
            if text != stored.tags.get(f"changed.{name}", stored.params.get(name, text))
        }
        entities = [self._entities.RunTag(name, text) for name, text in tags.items()]
        self._client.log_batch(self._id, params=new, tags=entities, synchronous=True)

    def _history_of(self, names: Sequence[str]) -> dict[tuple[str, int], str]:
        """The latest value of each metric at each step."""
        metrics = [each for name in names for each in self._client.get_metric_history(self._id, name)]
        metrics.sort(key=lambda each: each.timestamp)
        return {(each.key, each.step): _roughly(each.value) for each in metrics}

    def _send_samples(self, point: Point) -> None:
        for name, png in self._picture_names(point.samples).items():
            self._client.log_image(
                self._id, Image.open(io.BytesIO(png)), key=name, step=point.iteration, synchronous=True
            )
        self._client.set_tag(self._id, _SAMPLES_THROUGH, point.iteration, synchronous=True)
        self._samples_through = point.iteration


def _flattened(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in settings.items():
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            text = json.dumps(value, ensure_ascii=False) if isinstance(value, list) else str(value)
            yield prefix + name, text[:_LONGEST_VALUE]


def _roughly(value: float) -> str:
    """Equal for a value and for what the run's records and MLflow keep of it: 32 bits, and no infinity or -0."""
    with np.errstate(over="ignore"):
        return (float(np.float32(value)) + 0.0).hex()


def _address(uri: str, run: Any) -> str:
    if uri.startswith("http"):
        return f"{uri.rstrip('/')}/#/experiments/{run.experiment_id}/runs/{run.run_id}"
    return f"run {run.run_id} in {uri}"
