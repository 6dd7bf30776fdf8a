"""Weights that a step only reads and that no checkpoint is meant to hold, such as those of a metric's extractor."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from stepkit.step.state.inventory import replica_parts

_captured: weakref.WeakValueDictionary[int, tf.Tensor] = weakref.WeakValueDictionary()


@contextmanager
def reading_fixed_weights() -> Iterator[None]:
    """Notes the handles that the graph at hand first captures meanwhile."""
    graph = tf.compat.v1.get_default_graph()
    before = set(map(id, getattr(graph, "external_captures", ())))
    yield
    _captured.update({id(each): each for each in getattr(graph, "external_captures", ()) if id(each) not in before})


def is_fixed(variable: tf.Variable) -> bool:
    return any(id(part.handle) in _captured for part in replica_parts(variable))
