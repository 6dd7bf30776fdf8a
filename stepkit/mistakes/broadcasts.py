"""A column (B, 1) that meets a vector (B,), which compares each example with every other.

It looks at the ops and not at the loss, so a reduction hides nothing. A loss over pairs has such a matrix on purpose.
That shows in how its two sides were made, or in what is done with it afterwards.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from stepkit.base.frames import last_place
from stepkit.base.typed.silence import BROADCAST
from stepkit.compat.watching import current_frames
from stepkit.mistakes.lineage import Dims, Lineage, dims, is_column
from stepkit.mistakes.mistake import Mistake
from stepkit.mistakes.notes import Notes

_BROADCASTING = {
    *("Add", "AddV2", "Sub", "Mul", "MulNoNan", "Div", "RealDiv", "DivNoNan", "Pow", "SquaredDifference"),
    *("Maximum", "Minimum", "Xlogy", "Xlog1py", "Xdivy", "SelectV2", "LogicalAnd", "LogicalOr"),
    *("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"),
}
# Nobody does these to what they take for one value an example.
_FOR_MATRICES = {
    *("MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum", "Transpose", "Cholesky", "MatrixInverse", "MatrixSolve"),
    *("DiagPart", "MatrixDiagPartV3", "MatrixSetDiagV3", "MatrixBandPart", "GatherNd", "TopKV2", "ArgMax", "ArgMin"),
    *("Softmax", "LogSoftmax", "SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"),
}
# These fit any shape that they are given, so theirs says nothing. The gradient of a mean begins with one.
_FILLING = {"Const", "Fill", "ZerosLike", "OnesLike", "BroadcastTo", "Tile", "Reshape", "Placeholder"}


@dataclass(eq=False)
class _Meeting:
    place: str
    size: int | None
    is_meant: bool = False


@dataclass(frozen=True)
class _Square:
    meetings: frozenset[_Meeting] = frozenset()  # That it owes its shape to.
    is_matrix: bool = False  # It has that shape for a reason of its own, as a product of two matrices has.


class Broadcasts:
    def __init__(self, title: str) -> None:
        self.lineage = Lineage()
        self._title = title
        self._squares: Notes[_Square] = Notes()
        self._meetings: list[_Meeting] = []

    def note(self, op_type: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        inputs, outputs = ([each for each in side if isinstance(each, tf.Tensor)] for side in (inputs, outputs))
        self.lineage.note(op_type, inputs, outputs)
        squares = [self._square(each) for each in inputs if _is_square(dims(each))]
        meetings = frozenset(meeting for each in squares for meeting in each.meetings)
        is_matrix = op_type in _FOR_MATRICES or any(each.is_matrix for each in squares)
        if meetings and (is_matrix or any(_tells_its_axes_apart(op_type, dims(each)) for each in outputs)):
            for meeting in meetings:
                meeting.is_meant = True
        for output in (each for each in outputs if _is_square(dims(each))):
            self._squares.put(output, _Square(meetings, is_matrix) if squares else self._new(op_type, inputs, output))

    def mistakes(self) -> Iterator[Mistake]:
        for meeting in (each for each in self._meetings if not each.is_meant):
            size = meeting.size or "B"
            yield Mistake(
                BROADCAST,
                meeting.place,
                f"In {self._title}{meeting.place}, a tensor of shape ({size}, 1) meets one of shape ({size},). That "
                f"broadcasts to ({size}, {size}), so a loss made of it compares each example with every other. Give "
                "both one shape, with tf.squeeze(x, -1) on the first or y[:, None] on the second. For all pairs, "
                "write a[:, None] and b[None, :].",
            )

    def _square(self, tensor: Any) -> _Square:
        return self._squares.get(tensor) or _Square()

    def _new(self, op_type: str, inputs: Sequence[Any], output: Any) -> _Square:
        size = output.shape[0]
        if op_type not in _BROADCASTING or not self._is_a_slip(inputs, size):
            return _Square(is_matrix=op_type not in _FILLING)
        self._meetings.append(meeting := _Meeting(last_place(current_frames()), size))
        return _Square(frozenset([meeting]))

    def _is_a_slip(self, inputs: Sequence[Any], size: int | None) -> bool:
        columns = [self.lineage.of(each) for each in inputs if dims(each) == (size, 1)]
        rows = [self.lineage.of(each) for each in inputs if dims(each) == (size,)]
        return any(
            None not in (column.examples, row.examples) and column.examples is not row.examples and not column.is_turned
            for column in columns
            for row in rows
        )


def _is_square(shape: Dims | None) -> bool:
    return shape is not None and len(shape) == 2 and shape[0] == shape[1] and shape[0] != 0 and not is_column(shape)


def _tells_its_axes_apart(op_type: str, output: Dims | None) -> bool:
    """By the hardest pair of each example, or by a third axis for triplets."""
    return output is not None and (len(output) > 2 or (len(output) == 1 and op_type in ("Max", "Min")))
