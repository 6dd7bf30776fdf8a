"""What each kind of matrix product and convolution costs, in the sizes of its tensors. A multiply-add is two FLOPs."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple


class Axes(NamedTuple):
    """The product of `shape[begin:end]`, for a tensor as its function names it."""

    tensor: str
    dtype: int
    begin: int = 0
    end: int | None = None


class Cost(NamedTuple):
    """FLOPs: the factor times all the axes."""

    factor: int
    axes: list[Axes]


def cost_of(node: Any) -> Cost | None:
    """None for an op that is no product."""
    return next((rule(node) for pattern, rule in _RULES.items() if re.fullmatch(pattern, node.op)), None)


def hides_products(node: Any) -> bool:
    """Whether it may multiply matrices out of the graph's sight."""
    return bool(
        re.fullmatch(r"EagerPyFunc|Xla(CallModule|Dot|Conv|Einsum).*|.*Block(LSTM|Cell).*|BlockLSTM.*", node.op)
    )


def _input(node: Any, index: int, begin: int = 0, end: int | None = None, *, dtype: str = "T") -> Axes:
    return Axes(node.input[index], node.attr[dtype].type, begin, end)


def _output(node: Any, name: str = "output", end: int | None = None, *, dtype: str = "T") -> Axes:
    return Axes(f"{node.name}:{name}:0", node.attr[dtype].type, 0, end)


def _axis(node: Any, index: int, axis: int, *, dtype: str = "T") -> Axes:
    return _input(node, index, axis, axis + 1 or None, dtype=dtype)


def _matrices(node: Any) -> Cost:
    return Cost(2, [_output(node, "product"), _axis(node, 0, 0 if node.attr["transpose_a"].b else 1)])


def _batches_of_matrices(node: Any) -> Cost:
    first, result = ("Ta", "Tout") if "Ta" in node.attr else ("T", "T")
    return Cost(2, [_output(node, dtype=result), _axis(node, 0, -2 if node.attr["adj_x"].b else -1, dtype=first)])


def _sparse_by_dense(node: Any) -> Cost:
    return Cost(2, [_input(node, 1), _axis(node, 3, 0 if node.attr["adjoint_b"].b else 1)])


def _einsum(node: Any) -> Cost | None:
    operands, _, result = node.attr["equation"].s.decode().replace("...", ".").partition("->")
    first, comma, second = operands.partition(",")
    summed = sorted(set(first) & set(second) - {*result, "."})
    # After an ellipsis, an axis is known only from the end.
    axes = [at - len(first) if "." in first[:at] else at for at in map(first.index, summed)]
    return Cost(2, [_output(node), *(_axis(node, 0, axis) for axis in axes)]) if comma else None


def _convolution(node: Any) -> Cost:
    """Each gradient costs what the convolution does, and a transposed convolution is the gradient of its input."""
    reach = -2 if node.op.startswith("Depthwise") else -1  # The filter's axes that one output value sums over.
    kernel = _output(node, end=reach) if "BackpropFilter" in node.op else _input(node, 1, end=reach)
    return Cost(2, [_input(node, 2) if "Backprop" in node.op else _output(node), kernel])


def _cudnn_rnn(node: Any) -> Cost:
    """Each weight is used once for each example and time step, and twice on the way back."""
    return Cost(4 if "Backprop" in node.op else 2, [_input(node, 0, end=2), _input(node, 3)])


_RULES: dict[str, Callable[[Any], Cost | None]] = {
    r"MatMul": _matrices,
    r"BatchMatMul(V\d)?": _batches_of_matrices,
    r"SparseTensorDenseMatMul": _sparse_by_dense,
    r"Einsum": _einsum,
    r"Conv|(Conv2D|Conv3D|DepthwiseConv2dNative)(Backprop(Input|Filter)(V2)?)?": _convolution,
    r"CudnnRNN(Backprop)?(V\d)?": _cudnn_rnn,
}
