"""Tells a tensor whose size follows from the batch's values, as under a boolean mask, from one of an open shape."""

import re

import tensorflow as tf

_SIZED_BY_VALUES = re.compile("Where|Unique.*|DynamicPartition|NonMaxSuppression.*|ListDiff|(Sparse)?Segment.*")
_SIZED_BY_ARGUMENTS = re.compile(
    "(Strided)?Slice|Reshape|Tile|BroadcastTo|Pad(V2)?|TopKV2"  # By all but the first.
    "|(?P<all>Range|Fill)"
)
_MEASURING = ("Shape", "ShapeN", "Size", "Rank")


def is_sized_by_values(tensors: list[tf.Tensor]) -> bool:
    """Follows each size back to where it comes from, and each number that sets a size too."""
    waiting, seen = [(each, False) for each in tensors], set()
    while waiting:
        tensor, sets_a_size = waiting.pop()
        if (id(tensor), sets_a_size) in seen or not tf.is_symbolic_tensor(tensor):
            continue
        seen.add((id(tensor), sets_a_size))
        op = tensor.op
        if sets_a_size and op.type not in ("Const", "VariableShape"):
            if not op.inputs:
                return True
            waiting += [(each, op.type not in _MEASURING) for each in op.inputs]
        elif not tensor.shape.is_fully_defined():
            if _SIZED_BY_VALUES.fullmatch(op.type):
                return True
            sized = _SIZED_BY_ARGUMENTS.fullmatch(op.type)
            first = len(op.inputs) if sized is None else 0 if sized["all"] else 1
            numbers = range(first, 1 if op.type == "Fill" else len(op.inputs))
            waiting += [(each, place in numbers) for place, each in enumerate(op.inputs)]
    return False
