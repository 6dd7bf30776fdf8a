"""Brings a new stream to a saved position: by a jump where the source allows one, and by replay for the rest."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from stepkit.compat.in_tensorflow import tf_iterators
from stepkit.data.passes import CannotJump, Pass
from stepkit.data.sources.attributes import snapshot_of_contents
from stepkit.data.sources.generators import Generators
from stepkit.data.sources.opening import EachPass, batches_of
from stepkit.data.sources.python_sources import is_indexed, pass_over
from stepkit.data.stream import Position, Stream

State = dict[str, Any]

_REPLAY_STRIDE = 16


def trail_of(stream: Stream) -> State:
    """What its closed passes have left."""
    lines = b"\n".join(stream.drawn_by_each_end) if any(stream.drawn_by_each_end) else b""
    return {"drawn": np.frombuffer(lines, np.uint8), "first_batches": dict(stream.first_batches)}


def state_of(stream: Stream, *, is_last: bool) -> State | None:
    """None where the position says it all."""
    current = stream.current
    if (stream.passes_are_independent and current.skips_freely) or starts_the_next_pass(stream, current):
        return None
    try:
        return {"mark": current.mark(is_last=is_last), "latest": current.latest_draws(), **trail_of(stream)}
    except CannotJump as why:
        return {"why": str(why)}


def jump(stream: Stream, target: Position, state: State) -> bool:
    """To the saved mark, and says whether the saved batch is there. After `CannotJump` the stream is of no use."""
    mark, source = state["mark"], batches_of(stream.source)
    number = mark.get("passes", target.passes)
    if not (stream.passes_are_independent or isinstance(source, tf.data.Dataset)):
        _pass_over(stream, _drawn(state, number), [stream.seed_of(each) for each in range(number)])
    if stream.opened is None or (stream.passes != number and not isinstance(source, tf.data.Dataset)):
        stream.open(number, mark)
    stream.passes, stream.first_batches = number, state["first_batches"]
    if isinstance(source, tf.data.Dataset):
        stream.drawn_by_each_end = [b""] * number
    is_exact = stream.current.jump(mark)
    stream.moved(0)
    return is_exact


def begins_as_before(stream: Stream, target: Position, state: State) -> bool:
    """If not, its batches do not repeat, and no replay would bring them back."""
    stream.open(target.passes if stream.passes_are_independent else 0)
    return stream.first_batches.get(0) == state["first_batches"].get(0)


def starts_the_next_pass(stream: Stream, place: Position | Pass) -> bool:
    return place.ended and isinstance(stream.source, EachPass)


def replay(stream: Stream, target: Position) -> Iterator[int]:
    """From wherever the stream is. It yields the number of batches replayed, again and again."""
    if starts_the_next_pass(stream, target):
        stream.open(target.passes + 1)
        return
    if stream.passes_are_independent and (stream.opened is None or stream.passes != target.passes):
        stream.open(target.passes)
    while stream.passes < target.passes:
        yield from _skip(stream, sys.maxsize)
        stream.open(stream.passes + 1)
    current = stream.current
    yield from _skip(stream, sys.maxsize if target.ended and not current.endless else target.offset - current.offset)


def is_at(stream: Stream, target: Position) -> bool:
    place = (stream.passes, stream.current.offset)
    if place == (target.passes + 1, 0):
        return True
    is_blind = target.fingerprint is None or stream.reads_the_model
    return place == (target.passes, target.offset) if is_blind else stream.position() == target


def find_a_batch(stream: Stream, state: State) -> None:
    """To build the step on. A start with a `prefetch` of 0 has marked the end of a pass with none."""
    if state.get("mark", {}).get("batch", "") is None and stream.current.ended and not stream.reads_the_model:
        stream.open(stream.passes + 1)


def jump_evaluations(stream: Stream, count: int, state: State) -> bool:
    """Leaves the source as `count` evaluations did, reading one batch. After False the stream is of no use."""
    source, drawn = batches_of(stream.source), _drawn(state, count)
    if isinstance(source, tf.data.Dataset):
        for _ in range(count - 1):
            iter(source)
        stream.drawn_by_each_end = drawn[:-1]
    else:
        _pass_over(stream, drawn[:-1], [stream.seed_of(0)] * (count - 1))
    stream.open(0)
    stream.close(drawn[-1])
    stream.rewind()
    return stream.first_batches.get(count - 1) == state["first_batches"][count - 1]


def can_jump_evaluations(stream: Stream, count: int, state: State) -> bool:
    """It takes a second evaluation's first batch to show that a source keeps no state that is out of sight."""
    if stream.passes_are_independent or count < 2 or count - 1 not in state.get("first_batches", ()):
        return False
    source = batches_of(stream.source)
    if isinstance(source, tf.data.Dataset):
        return tf_iterators.shuffles(source) and tf_iterators.opens_each_shuffle_once(source)
    return is_indexed(source)


def replay_evaluations(stream: Stream, count: int, batches: int | None, state: State) -> Iterator[int]:
    """A source that shuffles by itself must be read as often as the run has read it. Yields like `replay`."""
    if stream.passes_are_independent or not count:
        return
    first, stream.ends_to_repeat = stream.position(), _drawn(state, count) if state else []
    for done in range(count):
        if done == 1 and first.fingerprint and stream.position() == first:  # It starts alike each time.
            stream.drawn_by_each_end *= count
            return
        yield from _skip(stream, batches or sys.maxsize)
        stream.rewind()


def _drawn(state: State, passes: int) -> list[bytes]:
    lines = state["drawn"].tobytes().split(b"\n")[:passes]
    return lines + [b""] * (passes - len(lines))


def _pass_over(stream: Stream, drawn: list[bytes], seeds: list[int]) -> None:
    if drawn and stream.opened is not None:
        stream.close(drawn[0])
    done = len(stream.drawn_by_each_end)
    pass_over(batches_of(stream.source), zip(seeds[done:], drawn[done:], strict=True))
    stream.drawn_by_each_end = drawn


def _skip(stream: Stream, batches: int) -> Iterator[int]:
    while batches > 0 and not stream.current.ended:
        skipped = stream.current.skip(batches if stream.current.skips_freely else min(batches, _REPLAY_STRIDE))
        stream.moved(skipped)
        batches -= skipped
        yield skipped


def snapshot_of_source(stream: Stream) -> Callable[[], None]:
    """Its result undoes a jump that has failed, since a recipe that holds its source ready-made cannot make another."""
    source = batches_of(stream.source)
    if stream.passes_are_independent or isinstance(source, tf.data.Dataset):
        return lambda: None
    generators = Generators(source)
    drawn, put_back = generators.read(generators.own), snapshot_of_contents(source)

    def undo() -> None:
        put_back()
        generators.write(drawn)

    return undo
