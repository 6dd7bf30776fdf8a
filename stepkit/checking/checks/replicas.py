"""An update that differs between one replica and two."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from stepkit.base.errors import some_of
from stepkit.checking.findings import Finding, fault, in_words, warning
from stepkit.checking.probe import Probe, are_same
from stepkit.checking.survey import Survey
from stepkit.checking.twins import Mismatch, Quantity, Twins
from stepkit.distribute.replicas import first_rows, has_rows, row_count, rows_of
from stepkit.step.state.inventory import replica_parts, rolled_back

_AVERAGE = (
    "Return per-example losses to stepkit.minimize, or divide their sum by the size of the global batch, as "
    "tf.nn.compute_average_loss does."
)


def drifting_variables(two: Probe, data: Survey) -> Iterator[Finding]:
    """With the step's real draws and updates."""
    with rolled_back(two.inventory):
        for at in two.moments():
            two.run(data.batches[at % len(data.batches)], at)
        drifted = [
            key
            for key, variable in two.weights_and_statistics().items()
            if variable.synchronization != tf.VariableSynchronization.ON_READ
            and not are_same(replica_parts(variable)[0], replica_parts(variable)[-1])
        ]
    if drifted:
        yield fault(
            "replicas",
            f"{some_of(drifted)} drifts apart between replicas, since each assigns its copy from its own share or "
            "draws. Work the value out from stepkit.gather(x), or give the variable an aggregation.",
        )


def unequal_updates(one: Probe, two: Probe, data: Survey) -> Iterator[Finding]:
    moments, twins = one.moments(), Twins(one, two)
    first, *others = data.batches
    rows = int(row_count(first))
    evens = [_even(each) for each in (first, *others[:1]) if rows > 1 and int(row_count(each)) == rows]
    cases = [(evens[0], at) for at in moments] + [(each, 0) for each in evens[1:]] if evens else []
    for batch, at in cases if rows % 2 == 0 or (evens and twins.runs_on_one(evens[0])) else []:
        if found := twins.mismatches(batch, at, _period(batch)):
            alike = twins.mismatches(_halves_alike(batch), at, _period(batch))
            yield from (fault("replicas", each) for each in _causes(found, set(alike)))
            return
    uneven = sorted(count for count in data.row_counts if count % 2)
    for count in {min(3, rows - 1 + rows % 2), *(each for each in uneven if each == 1)}:
        if problem := _on_uneven_shares(twins, moments, first_rows(first, count)):
            fix = "Return per-example losses to stepkit.minimize, which averages over the true global batch"
            if uneven:
                yield fault(
                    "replicas",
                    f"On uneven shares {problem} The data has batches of {uneven[0]}. {fix}, or keep batches even "
                    "with drop_remainder.",
                )
            else:
                yield warning(
                    "replicas",
                    f"On uneven shares {problem} This data splits evenly over two replicas, but a short last batch "
                    f"or another number of devices may not. {fix}.",
                )
            return


def _on_uneven_shares(twins: Twins, moments: list[int], batch: Any) -> str | None:
    if not twins.runs_on_one(batch):
        return None
    try:
        found = next(filter(None, (twins.mismatches(batch, at, 1) for at in moments)), None)
    except Exception as error:
        return f"the step fails with {in_words(error)}"
    if not found:
        return None
    names = some_of(each.name for each in sorted(found, reverse=True))
    return f"the update of {names} is not that of one device: each share's mean counts the same, whatever its size."


def _causes(found: dict[Quantity, Mismatch], with_halves_alike: set[Quantity]) -> Iterator[str]:
    """Where both shares hold the same examples, a wrong scale still shows, and a coupling of examples does not."""
    gradients = {each: _factor(mismatch) for each, mismatch in found.items() if each.is_gradient}
    for factor in set(gradients.values()) - {None}:
        names = some_of(each.name for each, its in gradients.items() if its == factor)
        cause = "is not scaled by the number of replicas" if factor > 1 else "is scaled by the number of replicas twice"  # type: ignore[operator]
        yield (
            f"On two replicas the gradient of {names} is {factor:g} times that on one, so its loss {cause}. Adam "
            f"hides this, but clipping and SGD do not. {_AVERAGE}"
        )
    others = {each for each, factor in gradients.items() if factor is None}
    if scaled := sorted(each.name for each in others & with_halves_alike):
        yield (
            f"On two replicas the gradient of {some_of(scaled)} differs, even from two equal shares. Either a term of "
            "its loss is not scaled by the number of replicas (for a weight penalty, use "
            "tf.nn.scale_regularization_loss), or it couples examples and needs stepkit.gather(x)."
        )
    if coupled := sorted(each.name for each in others - with_halves_alike):
        yield (
            f"On two replicas the gradient of {some_of(coupled)} differs, since its loss couples the examples of a "
            "batch, and each replica sees only its share. Take contrastive terms and batch statistics over "
            "stepkit.gather(x), and give a masked loss as stepkit.Weighted(values, mask)."
        )
    if not gradients:
        yield (
            f"On two replicas the step assigns another value to {some_of(each.name for each in found)}, since each "
            "replica sees only its share. Work the value out from stepkit.gather(x)."
        )


def _factor(mismatch: Mismatch) -> float | None:
    """2 or a half, if that is all the difference."""
    on_one, on_two = mismatch
    fits = (each for each in (2.0, 0.5) if on_one.shape == on_two.shape)
    return next((each for each in fits if np.linalg.norm(on_two - each * on_one) < 0.05 * np.linalg.norm(on_two)), None)


def _period(batch: Any) -> int:
    return math.gcd(*(leaf.shape[0] // 2 for leaf in tf.nest.flatten(batch) if has_rows(leaf)))


def _even(batch: Any) -> Any:
    return tf.nest.map_structure(
        lambda leaf: rows_of(leaf, 0, leaf.shape[0] // 2 * 2) if has_rows(leaf) else leaf, batch
    )


def _halves_alike(batch: Any) -> Any:
    def doubled(leaf: Any) -> Any:
        halves = [rows_of(leaf, 0, leaf.shape[0] // 2)] * 2
        return tf.sparse.concat(0, halves) if isinstance(leaf, tf.SparseTensor) else tf.concat(halves, 0)

    return tf.nest.map_structure(lambda leaf: doubled(leaf) if has_rows(leaf) else leaf, batch)
