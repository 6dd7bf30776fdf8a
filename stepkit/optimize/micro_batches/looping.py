"""Runs the pieces in a loop in the graph, whose size then does not depend on their number.

The first piece stands before the loop. It builds the models and the optimizers, and shows what the loop must carry.
"""

from typing import Any, NamedTuple

import tensorflow as tf

from stepkit.base.errors import StepkitError
from stepkit.compat.in_tensorflow.tf_random import UNCOUNTED_LOOP
from stepkit.distribute.devices import tune_allocator
from stepkit.distribute.replicas import part_of, replica_count, row_count
from stepkit.optimize.gradients import Gradients, added
from stepkit.optimize.micro_batches.cutting import Stretch, cuts_alike, piece_of, stretches
from stepkit.optimize.micro_batches.joining import joined, map_joinable
from stepkit.optimize.micro_batches.piles import Pile, dense_parts
from stepkit.optimize.micro_batches.sizes import is_sized_by_values
from stepkit.optimize.micro_batches.splitting import may_loop
from stepkit.optimize.passes import Passes
from stepkit.optimize.shortcuts.kernels import let_leaky_relus_fuse
from stepkit.optimize.shortcuts.shared_backward import share_backward_passes


class _Result(NamedTuple):
    outputs: Any
    rows: Any


class _Unlike(StepkitError):
    def __init__(self) -> None:
        super().__init__(
            "forward returns other values, or trains other variables, from one micro-batch to the next. "
            "Make it independent of how often it has been called."
        )


def run_in_pieces(passes: Passes, batch: Any, count: int) -> Any:
    """Gives the joined outputs."""
    tune_allocator(count)
    loops = count > 2 and may_loop() and cuts_alike(batch, count)

    def run(index: int) -> _Result:
        piece = (piece_of if loops else part_of)(batch, index, count)
        return _Result(passes.run(piece), row_count(piece))

    results = [first := run(0)]
    rest = range(1, count)
    if loops and not passes.meets_other_replicas and not _would_mislead_xla(batch, first, passes):
        rest = range(0)
        for stretch in stretches(batch, count):
            try:
                is_single = isinstance(length := stretch.stop - stretch.start, int) and length == 1
                results.append(run(stretch.start) if is_single else _loop(passes, batch, count, stretch, first))
            except _Unlike:
                if not isinstance(stretch.start, int):
                    raise
                rest = range(stretch.start, count)
                break
    results += map(run, rest)
    return joined([each.outputs for each in results], [each.rows for each in results])


def _loop(passes: Passes, batch: Any, count: int, stretch: Stretch, first: _Result) -> _Result:
    """Dense gradients add up as it goes round. Sparse ones and the outputs are piled up."""
    before = passes.totals()
    dense = {place: each for place, each in enumerate(before) if isinstance(each, tf.Tensor)}
    piles = {path: Pile(each, stretch.stop - stretch.start) for path, each in _to_pile(first, before).items()}

    def body(index: tf.Tensor, sums: list[tf.Tensor], lists: list[Any]) -> tuple[Any, ...]:
        piece, carried = piece_of(batch, index, count, stretch.is_long), dict(zip(dense, sums, strict=True))
        passes.set_totals([carried.get(place) for place in range(len(before))])
        result = _Result(passes.run(piece), row_count(piece))
        found = _to_pile(result, totals := passes.totals())
        is_alike = len(totals) == len(before) and found.keys() == piles.keys()
        if not (is_alike and dense.keys() == {at for at, each in enumerate(totals) if isinstance(each, tf.Tensor)}):
            raise _Unlike
        if not all(pile.takes(found[path]) for path, pile in piles.items()):
            raise _Unlike
        lists = [
            piles[at].written(each, index - stretch.start, found[at]) for at, each in zip(piles, lists, strict=True)
        ]
        let_leaky_relus_fuse(graph := tf.compat.v1.get_default_graph())
        share_backward_passes(graph)
        return index + 1, [tf.ensure_shape(totals[place], each.shape) for place, each in dense.items()], lists

    state = (stretch.start, list(dense.values()), [pile.lists for pile in piles.values()])
    with passes.after_the_earlier(), passes.undone():
        _, sums, lists = tf.while_loop(
            lambda index, *_: index < stretch.stop, body, state, parallel_iterations=1, name=UNCOUNTED_LOOP
        )
    sums, emptied = _all_at_once((sums, [pile.emptied(each) for pile, each in zip(piles.values(), lists, strict=True)]))
    whole = {path: pile.joined(each) for (path, pile), each in zip(piles.items(), emptied, strict=True)}
    summed = dict(zip(dense, sums, strict=True))
    with_sparse = added(before, [whole.get(("totals", place)) for place in range(len(before))])
    passes.set_totals([summed.get(place, each) for place, each in enumerate(with_sparse)])
    return _Result(*map_joinable(lambda path, _: whole[path], _with_tensor_rows(first)))


def _all_at_once(results: Any) -> Any:
    """On several replicas XLA compiles in stages, and no list may pass from one to the next."""
    if replica_count() == 1:
        return results
    return tf.nest.pack_sequence_as(results, tf.identity_n(tf.nest.flatten(results)))


def _to_pile(result: _Result, totals: Gradients) -> dict[tuple[Any, ...], Any]:
    found: dict[tuple[Any, ...], Any] = {}
    map_joinable(found.setdefault, _with_tensor_rows(result))
    return found | {("totals", at): each for at, each in enumerate(totals) if isinstance(each, tf.IndexedSlices)}


def _with_tensor_rows(result: _Result) -> _Result:
    return result._replace(rows=tf.convert_to_tensor(result.rows))


def _would_mislead_xla(batch: Any, first: _Result, passes: Passes) -> bool:
    """It gives all tensors of a list the size of the last. It takes no ragged or sparse batch, so those are safe."""
    if any(isinstance(leaf, tf.RaggedTensor | tf.SparseTensor) for leaf in tf.nest.flatten(batch)):
        return False
    return is_sized_by_values(
        [part for each in _to_pile(first, passes.totals()).values() for part in dense_parts(each)]
    )
