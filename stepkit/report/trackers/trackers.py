"""The writer behind the `log` option."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from stepkit.base.epoch import Values
from stepkit.base.errors import printable
from stepkit.base.extras import require_extra
from stepkit.base.typed.spans import seconds_from
from stepkit.base.typed.trackers import parse_log
from stepkit.base.urls import without_secrets
from stepkit.report.loggers.writer import RunInfo, Writer
from stepkit.report.trackers.courier import Courier
from stepkit.report.trackers.messages import Ending, Message, Opening, Point

_PATIENCE_SECONDS = 60
_SHARE_WHEN_PAUSED = 1 / 3  # A scheduler kills a job soon after its signal, and the next start sends the rest.
_OF_ONE_START = ("fresh", "allow_changes", "silence", "log")


def trackers_for(log: str | Sequence[str] | None) -> tuple[Writer, ...]:
    return (Trackers(names),) if (names := parse_log(log)) else ()


class Trackers(Writer):
    def __init__(self, names: Sequence[str]) -> None:
        for name in names:
            require_extra(name, name, f"--log {name}")
        self._names = names
        self._patience = seconds_from("STEPKIT_TRACKER_SECONDS", _PATIENCE_SECONDS)
        self._couriers: list[Courier] = []
        self._samples: dict[str, bytes] = {}

    def on_start(self, run: RunInfo) -> None:
        """Each client picks from the earlier points those that its tracker lacks."""
        self._couriers = [Courier(name, self._patience, has_records=run.dir is not None) for name in self._names]
        try:
            self._post(Opening(run.id, printable(run.name), _settings_of(run)))
            for iteration, values, samples in run.earlier():
                self._post(Point(iteration, values, samples, time.time()))
        except BaseException:
            for courier in self._couriers:
                courier.dismiss()
            raise

    def on_samples(self, samples: Mapping[str, bytes], iteration: int) -> None:
        self._samples = dict(samples)

    def __call__(self, values: Values, iteration: int) -> None:
        samples, self._samples = self._samples, {}
        self._post(Point(iteration, {name: float(each) for name, each in values.items()}, samples, time.time()))

    def on_end(self, status: str) -> None:
        share = _SHARE_WHEN_PAUSED if status in ("paused", "interrupted") else 1
        deadline = time.monotonic() + self._patience * share
        with ExitStack() as afterwards:
            for courier in self._couriers:
                afterwards.callback(courier.dismiss)
            self._post(Ending(status))
            for courier in self._couriers:
                courier.wait_until(deadline)

    def _post(self, message: Message) -> None:
        for courier in self._couriers:
            courier.post(message)


def _settings_of(run: RunInfo) -> dict[str, Any]:
    """The fields of the config, and the options under a name of their own."""
    config = run.config if isinstance(run.config, dict) else {} if run.config is None else {"config": run.config}
    options = {name: value for name, value in run.options.items() if name not in _OF_ONE_START}
    return _fit_to_send({**config, "stepkit_options" if "options" in config else "options": options})


def _fit_to_send(value: Any) -> Any:
    if isinstance(value, dict):
        return {printable(name): _fit_to_send(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_fit_to_send, value))
    return printable(without_secrets(value)) if isinstance(value, str) else value
