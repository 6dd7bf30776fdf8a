"""Converts a model in a scratch folder, runs the file there, and moves it to its place only if it is right."""

import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import keras
import tensorflow as tf

from stepkit.base.errors import listing
from stepkit.base.log import logger
from stepkit.compat.numerics import computing_with
from stepkit.inference.exporting.converters.calls import calls_of
from stepkit.inference.exporting.converters.comparing import Agreement, Mismatch, compare
from stepkit.inference.exporting.converters.endpoint import endpoint_of, in_portable_form
from stepkit.inference.exporting.converters.recurrent import recurrent_layers, unrolled, worth_unrolling
from stepkit.inference.exporting.converters.runtimes import Runtime
from stepkit.inference.exporting.converters.signatures import Signature, has_usable_inputs, signature_of
from stepkit.inference.exporting.converters.silence import silenced
from stepkit.inference.exporting.converters.trials import Trial, trials_of
from stepkit.inference.exporting.refusal import NotExportable, gist
from stepkit.inference.outputs import staged
from stepkit.step.state.inventory import Inventory, rolled_back
from stepkit.store.files import writing_to
from stepkit.store.places.place import Place


@dataclass(frozen=True)
class Checked:
    """What a file was seen to do."""

    runtime: str
    signature: Signature
    outputs: list[str]
    agreement: Agreement


@dataclass(frozen=True)
class _Form:
    """One way to hand a model to the converter."""

    signature: Signature
    unrolled: Sequence[keras.layers.RNN] = ()


class Converter:
    def __init__(self, runtime: Runtime, inventory: Inventory, layers: Collection[keras.Layer]) -> None:
        self._runtime, self._inventory = runtime, inventory
        with silenced():
            self._calls = calls_of([each for each in layers if not has_usable_inputs(each)], inventory)

    def write(self, layer: keras.Layer, target: Place) -> Checked:
        signature = signature_of(layer, self._calls.get(id(layer)))
        with writing_to(tempfile.gettempdir()), tempfile.TemporaryDirectory(prefix="stepkit-") as scratch:
            file = Path(scratch, "model" + Path(target.name).suffix)
            with silenced(), computing_with("float32"), in_portable_form(layer):
                checked = self._first_that_works(layer, signature, file)
            with staged(target) as aside:
                shutil.copyfile(file, aside)
        if rows := checked.signature.rows:
            logger.warning(f"{target} takes batches of {rows} only, since it does not convert with an open size.")
        return checked

    def _first_that_works(self, layer: keras.Layer, signature: Signature, file: Path) -> Checked:
        refusals = []
        for form, trials in self._runnable_forms(layer, signature):
            try:
                return self._checked(layer, form, trials, file)
            except OSError:
                raise
            except Exception as error:  # Converters and runtimes raise every kind.
                refusals.append(self._refusal(layer, error))
        raise refusals[-1]

    def _runnable_forms(self, layer: keras.Layer, signature: Signature) -> Iterator[tuple[_Form, list[Trial]]]:
        """From the most useful on, and at least one. LiteRT has no loop over time for a batch of unknown size."""
        has_run = False
        for rows in (None, 1):
            with suppress(NotExportable):
                trials, has_run = self._trials(layer, resized := signature.with_rows(rows)), True
                yield _Form(resized), trials
                if rows is None and (recurrent := worth_unrolling(layer)):
                    yield _Form(resized, recurrent), trials
        if not has_run:  # It may take only the size that it was made for, as a stateful layer does.
            yield _Form(signature), self._trials(layer, signature)

    def _trials(self, layer: keras.Layer, signature: Signature) -> list[Trial]:
        # A GPU rounds more coarsely, and lets an index pass that is out of range.
        with rolled_back(self._inventory), tf.device("CPU:0"):
            return trials_of(layer, signature)

    def _checked(self, layer: keras.Layer, form: _Form, trials: Sequence[Trial], file: Path) -> Checked:
        with unrolled(form.unrolled):
            self._runtime.convert(endpoint_of(layer, form.signature), form.signature.inputs, file)
        agreement = compare(self._runtime.open(file), trials)
        return Checked(self._runtime.name, form.signature, list(trials[0].outputs[0]), agreement)

    def _refusal(self, layer: keras.Layer, error: Exception) -> NotExportable:
        runtime, fix = self._runtime.name, "or try another --format: saved_model has all of TensorFlow's ops."
        if isinstance(error, Mismatch) and any(each.stateful for each in recurrent_layers(layer)):
            return NotExportable(f"{runtime} forgets a stateful layer's state. Make it an input and an output, {fix}")
        if isinstance(error, Mismatch):
            return NotExportable(f"In {runtime}, {error}. Export its parts to find the layer at fault, {fix}")
        if ops := set(self._runtime.missing_op.findall(str(error))):
            return NotExportable(f"{runtime} has no counterpart of TensorFlow's {listing(ops)}. Do without that, {fix}")
        return NotExportable(f"It does not convert for {runtime}: {gist(error)} Change that part of the model, {fix}")
