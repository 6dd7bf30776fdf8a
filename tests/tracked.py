"""Trackers that stay on this machine, and reading back what they were sent."""

import json
import struct
import threading
from dataclasses import dataclass, field
from pathlib import Path

_BLOCK, _HEADER = 32768, 7


def private_environment(folder):
    """W&B is offline, with no probe of the machine. Neither client reports on itself."""
    return {
        "DO_NOT_TRACK": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_X_DISABLE_MACHINE_INFO": "true",
        "WANDB_X_DISABLE_META": "true",
        "WANDB_X_DISABLE_STATS": "true",
        **{f"WANDB_{kind}DIR": str(folder) for kind in ("", "CACHE_", "CONFIG_", "DATA_")},
    }


class Mlflow:
    """One experiment."""

    def __init__(self, uri, experiment):
        import mlflow

        self.client, self._experiment = mlflow.MlflowClient(uri), experiment

    def runs(self):
        """The oldest first."""
        found = self.client.get_experiment_by_name(self._experiment)
        return self.client.search_runs([found.experiment_id], order_by=["start_time ASC"]) if found else []

    def only_run(self):
        (run,) = self.runs()
        return run

    def curve(self, name="loss", run=None):
        history = self.client.get_metric_history((run or self.only_run()).info.run_id, name)
        return [(each.step, each.value) for each in sorted(history, key=lambda each: (each.step, each.timestamp))]

    def pictures(self):
        files = self.client.list_artifacts(self.only_run().info.run_id, "images")
        return sorted(each.path for each in files if each.path.endswith(".png"))


class MlflowServer:
    """MLflow's own web application on loopback. It is `up`, `down`, `hanging`, or refuses `pictures`."""

    def __init__(self):
        from mlflow.server import app
        from werkzeug.serving import make_server

        self.state, self.refusals = "up", 0
        self._app, self._closing = app, threading.Event()
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.uri = f"http://127.0.0.1:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self):
        self._closing.set()
        self._server.shutdown()

    def _answer(self, request, respond):
        state = self.state
        if state == "up" or (state == "pictures" and "artifacts" not in request["PATH_INFO"]):
            return self._app(request, respond)
        self.refusals += 1
        if state == "hanging":
            self._closing.wait()
        respond("503 Service Unavailable", [])
        return [b""]


@dataclass
class WandbRun:
    folder: Path
    id: str = ""
    name: str = ""
    project: str = ""
    config: dict = field(default_factory=dict)
    rows: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    is_preempting: bool = False
    exit_code: int | None = None

    def curve(self, name="loss"):
        return [(row["_step"], row[name]) for row in self.rows if name in row]


def wandb_runs():
    """The offline folders, the oldest first."""
    files = sorted(Path("wandb").glob("offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns)
    return list(map(_wandb_run, files))


def _wandb_run(path):
    run = WandbRun(path.parent)
    for record in _records(path.read_bytes()):
        kind = record.WhichOneof("record_type")
        if kind == "run":
            run.id, run.name, run.project = record.run.run_id, record.run.display_name, record.run.project
            run.config = _items(record.run.config.update)
        elif kind == "history":
            run.rows.append({"_step": record.history.step.num} | _items(record.history.item))
        elif kind == "summary":
            run.summary |= _items(record.summary.update)
        elif kind == "preempting":
            run.is_preempting = True
        elif kind == "exit":
            run.exit_code = record.exit.exit_code
    return run


def _items(items):
    return {each.key or ".".join(each.nested_key): json.loads(each.value_json) for each in items}


def _records(content):
    """The file is a log of LevelDB's: blocks of pieces, each with a checksum, a length and its place in a record."""
    from wandb.proto.wandb_internal_pb2 import Record

    at, whole = _HEADER, b""
    while at + _HEADER <= len(content):
        length, place = struct.unpack_from("<HB", content, at + 4)
        whole += content[at + _HEADER : at + _HEADER + length]
        at += _HEADER + length
        if (left := -at % _BLOCK) < _HEADER:
            at += left
        if place in (1, 4):  # The only piece, or the last.
            yield Record.FromString(whole)
            whole = b""
