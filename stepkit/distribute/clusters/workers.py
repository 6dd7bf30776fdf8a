"""The coordinator of a cluster's workers.

Small messages go through the chief's store of keys and values, where a wait has a limit and knows whom it is for.
"""

import itertools
import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import tensorflow as tf

from stepkit.base.errors import Diverged, RunFailed, StepkitError
from stepkit.compat.in_tensorflow import tf_cluster
from stepkit.distribute.clusters.cluster import Cluster
from stepkit.distribute.clusters.watchdog import watchdog_of
from stepkit.distribute.coordinator import Coordinator, Value

_POLL_SECONDS = 0.5  # Between polls, Python handles signals.
_GRACE_SECONDS = 5.0  # For the others to hear of a fault, before their collective ops are aborted.
_CHUNK_BYTES = 2**26
_KINDS: dict[str, type[StepkitError]] = {kind.__name__: kind for kind in (Diverged, RunFailed, StepkitError)}
_CUT_OFF = re.compile("Collective (ops is aborted|has timed out)|CoordinationService|Collective(Reduce|Gather|Bcast)")
_RESTART = "Start all workers again to continue from the last checkpoint."

_rounds = itertools.count()  # The store lasts as long as the process, through any number of jobs.


class Workers(Coordinator):
    def __init__(self, cluster: Cluster, strategy: tf.distribute.Strategy, peer_timeout: float) -> None:
        self.size, self.index = len(cluster.addresses), cluster.index
        self._cluster = cluster
        self._strategy = strategy
        self._peer_timeout = peer_timeout
        self._known: BaseException | None = None  # An error that all workers have heard of.
        self._has_ended = False  # Some worker is on its way out.
        self._is_cut_off = False
        self._round = 0
        self._watchdog = watchdog_of(strategy)
        self._watchdog.arm(peer_timeout, lambda: _abort(self._stuck("Another worker")))

    def gather(self, topic: str, value: Value) -> list[Value]:
        messages = self._exchange({"topic": topic, "value": value}, self._peer_timeout)
        if fault := next((each["fault"] for each in messages if "fault" in each), None):
            self._known = _KINDS[fault[0]](fault[1])
            raise self._known
        if len(topics := sorted({each["topic"] for each in messages})) > 1:
            raise RunFailed(
                f"The workers are out of step: at once at '{topics[0]}' and at '{topics[1]}'. Give all the same "
                "command, and data with the same batches."
            )
        return [each["value"] for each in messages]

    def gather_bytes(self, topic: str, content: bytes) -> list[bytes]:
        return [
            b"".join(
                self._broadcast(content[at : at + _CHUNK_BYTES] * (sender == self.index), min(_CHUNK_BYTES, size - at))
                for at in range(0, size, _CHUNK_BYTES)
            )
            for sender, size in enumerate(self.gather(topic, len(content)))
        ]

    @contextmanager
    def working(self) -> Iterator[None]:
        try:
            with self._announcing_faults(ends=True):
                yield
                self.gather("the end", None)
        finally:
            with suppress(RunFailed, tf.errors.OpError):
                self._leave()

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            if not _is_about_a_peer(error):
                raise
            raise self._cut_off(self._cause_of(error)) from None

    @contextmanager
    def together(self) -> Iterator[None]:
        with self._announcing_faults(ends=False):
            yield
            self.gather("the end of the user's code", None)

    def can_save_after(self, error: Exception) -> bool:
        return not self._has_ended

    @contextmanager
    def _announcing_faults(self, *, ends: bool) -> Iterator[None]:
        try:
            with self.explaining():
                yield
        except BaseException as error:
            self._watchdog.forget_wait()
            if error is self._known:
                raise
            self._known = error
            self._announce(error, ends=ends or isinstance(error, RunFailed) or not isinstance(error, Exception))
            raise

    def _announce(self, error: BaseException, *, ends: bool) -> None:
        kind = next((name for name, each in _KINDS.items() if isinstance(error, each)), None)
        cause = str(error) if kind else f"{type(error).__name__}: {error}"
        message = f"{self._name(self.index)} failed: {cause}"
        try:
            self._exchange({"fault": [kind or "RunFailed", message], "ends": ends}, _GRACE_SECONDS)
        except (RunFailed, tf.errors.OpError):
            self._cut_off(message)
        self._known = error

    def _cut_off(self, message: str) -> RunFailed:
        """Gives up on the others, and releases any that wait in a collective op."""
        if not self._is_cut_off:
            _abort(message)
        self._has_ended = self._is_cut_off = True
        self._known = RunFailed(message)
        return self._known

    def _cause_of(self, error: tf.errors.OpError) -> str:
        if told := re.search("<stepkit>(.*?)</stepkit>", error.message, re.DOTALL):
            return told[1]
        if isinstance(error, tf.errors.DeadlineExceededError):
            return self._stuck("Another worker")
        try:
            failed = [index for index in tf_cluster.failed_workers(self._cluster.spec) if index != self.index]
        except tf.errors.OpError:
            failed = [0]  # It is the chief that keeps the list.
        return self._lost(self._name(failed[0]) if failed else "Another worker")

    def _exchange(self, message: dict[str, Any], seconds: float) -> list[dict[str, Any]]:
        self._round, deadline = next(_rounds), time.monotonic() + seconds
        if self.is_chief:
            others = [self._take(f"{self._round}/{index}", index, deadline) for index in range(1, self.size)]
            tf_cluster.post(f"stepkit/{self._round}/all", text := json.dumps([message, *map(json.loads, others)]))
            tf_cluster.withdraw(f"stepkit/{self._round - 1}")  # All have read it, or they would not be here.
        else:
            tf_cluster.post(f"stepkit/{self._round}/{self.index}", json.dumps(message))
            # The chief gives up first, since it knows who is missing.
            text = self._take(f"{self._round}/all", 0, deadline + 2 * _POLL_SECONDS)
        messages: list[dict[str, Any]] = json.loads(text)
        self._has_ended |= any(each.get("ends") for each in messages)
        return messages

    def _take(self, key: str, sender: int, deadline: float) -> str:
        while (text := tf_cluster.fetch(f"stepkit/{key}", _POLL_SECONDS)) is None:
            if failed := tf_cluster.failed_workers(self._cluster.spec):
                raise self._giving_up(self._lost(self._name(failed[0])))
            if time.monotonic() > deadline:
                raise self._giving_up(self._stuck(self._name(sender)))
        return text

    def _giving_up(self, message: str) -> RunFailed:
        # With a fault of its own to tell, that is the better message to abort with.
        return RunFailed(message) if self._known is not None else self._cut_off(message)

    def _leave(self) -> None:
        """The store ends with the chief, which therefore stays until all have read its last message."""
        if self._is_cut_off:
            return
        if not self.is_chief:
            tf_cluster.post(f"stepkit/{self._round}/left/{self.index}", "")
            return
        for index in range(1, self.size):
            tf_cluster.fetch(f"stepkit/{self._round}/left/{index}", _GRACE_SECONDS)

    def _broadcast(self, content: bytes, size: int) -> bytes:
        """As a sum, to which all but the sender add zeros."""
        words = np.frombuffer(content.ljust(size + -size % 8, b"\0"), np.int64)
        return self._strategy.reduce("SUM", tf.constant(words), axis=None).numpy().tobytes()[:size]

    def _name(self, index: int) -> str:
        return f"Worker {index} ({self._cluster.addresses[index]})"

    def _lost(self, who: str) -> str:
        return f"{who} has failed or cannot be reached. See its own output for the cause. {_RESTART}"

    def _stuck(self, who: str) -> str:
        return (
            f"{who} has not answered for {self._peer_timeout:g} s. It is stuck, or has other batches than this one. "
            f"If it is only slow, as in a long hook, raise peer_timeout. {_RESTART}"
        )


def _abort(message: str) -> None:
    with suppress(tf.errors.OpError):  # Another has done so already.
        tf_cluster.abort_cluster(f"<stepkit>{message}</stepkit>")


def _is_about_a_peer(error: tf.errors.OpError) -> bool:
    kinds = (tf.errors.AbortedError, tf.errors.DeadlineExceededError, tf.errors.UnavailableError)
    return "<stepkit>" in error.message or (isinstance(error, kinds) and bool(_CUT_OFF.search(error.message)))
