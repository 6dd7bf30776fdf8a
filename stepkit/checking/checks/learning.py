"""Models, optimizers and counters that do not move."""

import itertools
from collections.abc import Container, Iterator
from typing import Any

import keras

from stepkit.base.errors import some_of
from stepkit.base.typed.silence import IDLE_OPTIMIZER, parse_silence
from stepkit.checking.findings import Finding, fault, warning
from stepkit.checking.probe import Probe, Subject, changed_keys, values_of
from stepkit.checking.spy import Spy
from stepkit.compat.in_keras import keras_internals
from stepkit.mistakes.idle_optimizers import never_applied, optimizers_to_apply
from stepkit.optimize.updates import layers_in_module
from stepkit.step.state.inventory import Key, backing

_PATIENT_STEPS = 24  # Enough for a loss scale to find its level.


class Learning:
    """Gathers evidence over a run's stages. Variables are known by their keys, since start_epoch may replace them."""

    def __init__(self, probe: Probe, subject: Subject, changed_in_a_run: set[Key]) -> None:
        self._probe = probe
        self._batches = subject.data.batches
        self._may_idle = IDLE_OPTIMIZER in parse_silence(subject.recipe.options.silence)
        self._spy = Spy(probe.inventory, applies=True)
        self._changed = set(changed_in_a_run)
        self._trainable: set[Key] = set()
        self._offered: set[Key] = set()
        self._reached: set[Key] = set()  # By a gradient, be it zero.
        self._pushed: set[Key] = set()  # By one that is not.
        self._has_counted = False

    def enter(self, epoch: int) -> None:
        """start_epoch may be what changes a model, as when it copies weights to a target network."""
        before = values_of(self._probe.inventory.variables)
        self._probe.enter(epoch)
        self._changed.update(changed_keys(before, values_of(self._probe.inventory.variables)))

    def observe(self) -> None:
        """Runs steps in the probe's present stage, until all is seen to move or there is no hope of it."""
        probe, inventory = self._probe, self._probe.inventory
        moments, before = probe.moments(), values_of(inventory.variables)
        self._trainable |= self._keys_of({id(backing(each)) for each in self._trainable_variables()})
        accumulating = max((each.gradient_accumulation_steps or 0 for each in inventory.optimizers.values()), default=0)
        steps = [*moments, *range(1, _PATIENT_STEPS), *moments * accumulating]
        probe.training.forget()
        for count, (at, batch) in enumerate(zip(steps, itertools.cycle(self._batches)), 1):
            with self._spy.watching():
                probe.run(batch, at)
            gradients = self._spy.take_gradients()
            self._offered |= self._keys_of(self._spy.offered)
            self._reached.update(gradients)
            self._pushed.update(key for key, gradient in gradients.items() if gradient.any())
            self._changed.update(changed_keys(before, values_of(inventory.variables)))
            self._has_counted |= probe.record.iteration is None or probe.record.iteration.numpy() != at
            if count >= len(moments) and not any(each.severity == "fault" for each in self.findings()):
                break
        probe.training.forget()

    def findings(self, known_to_idle: Container[str] = ()) -> Iterator[Finding]:
        record = self._probe.record
        for name, model in record.members("models").items():
            yield from self._of_model(name, model)
        for name in () if self._may_idle else optimizers_to_apply(record).keys() - self._spy.applied:
            has_moved = any(key.owner == ("optimizers", name) and key.path == "iteration" for key in self._changed)
            if not (has_moved or name in known_to_idle):
                yield fault("learning", str(never_applied(name)))
        idle = sorted(key for key in self._trainable - self._changed if key.owner.kind == "variables")
        if idle:
            yield warning(
                "learning",
                f"The trainable variable {some_of(idle)} never changes. List it in an update, or give it "
                "trainable=False.",
            )
        if not self._has_counted:
            yield fault(
                "learning",
                f"{record.name}.iteration does not advance. A plain object counts for itself: end its train with "
                "self.iteration.assign_add(1).",
            )

    def _of_model(self, name: str, model: Any) -> Iterator[Finding]:
        keys, subject = self._own_keys(name), f"The trainable model '{name}'"
        freeze = "If it is meant to stay as it is, set its trainable to False."
        if not keys:
            if _awaits_weights(model):
                yield fault("learning", f"{subject} is never called, so it gets no gradient. Use it, or remove it.")
        elif keys & self._offered and not keys & self._pushed:
            yield fault(
                "learning",
                f"{subject} gets no gradient, or one of zero. Call it under the tape, and look for stop_gradient, "
                f"argmax, rounding, a cast to integers or a factor of 0 between it and its loss. {freeze}",
            )
        elif keys & self._pushed and not keys & self._changed:
            yield fault("learning", f"{subject} never changes, though it has gradients. Raise its learning rate.")
        elif not keys & self._changed:
            yield fault(
                "learning",
                f"{subject} never changes: it gets no gradient, since no optimizer is given it. List it in the "
                f"updates of minimize, or apply gradients to its variables. {freeze}",
            )
        elif keys & self._offered and (left_out := sorted(keys - self._reached - self._changed)):
            yield warning("learning", f"No gradient reaches {some_of(left_out)}. Use those layers, or freeze them.")

    def _own_keys(self, name: str) -> set[Key]:
        """The layers that it shares would otherwise hide that the rest of a model stands still."""
        variables = self._probe.inventory.variables
        keys = {key for key in self._trainable if key.owner == ("models", name) and key in variables}
        shared = {id(each) for key, each in variables.items() if key.owner.kind == "models" and key.owner.name != name}
        return {key for key in keys if id(variables[key]) not in shared} or keys

    def _trainable_variables(self) -> Iterator[Any]:
        for model in self._probe.record.members("models").values():
            yield from (each for part in (model, *layers_in_module(model)) for each in part.trainable_variables)
        for key, variable in self._probe.inventory.variables.items():
            if key.owner.kind == "variables" and variable.trainable and variable.dtype.is_floating:
                yield variable

    def _keys_of(self, identities: set[int]) -> set[Key]:
        return {key for key, variable in self._probe.inventory.variables.items() if id(variable) in identities}


def _awaits_weights(model: Any) -> bool:
    layers = keras_internals.sublayers(model) if isinstance(model, keras.Layer) and model.trainable else []
    has_weights = (hasattr(each, "kernel_initializer") or hasattr(each, "embeddings_initializer") for each in layers)
    return any(has_weights) and not model.weights
