"""The operators and methods of LoDTensor that run ops. The class declares their types."""

from collections.abc import Callable, Sequence
from types import NotImplementedType

from lodtensor.core.tensor import Binary, LoDTensor, Method, TensorLike
from lodtensor.ops import elementwise as each
from lodtensor.ops import reduce
from lodtensor.ops.cumulative import cumsum
from lodtensor.ops.diagonals import diagonal
from lodtensor.ops.index import index
from lodtensor.ops.levels import lod_reset, rows
from lodtensor.ops.matmul import matmul
from lodtensor.ops.shape import ravel, reshape, squeeze, swapaxes, transpose
from lodtensor.ops.values import cast, copy

Function = Callable[[TensorLike, TensorLike], LoDTensor]


def _reflected(function: Function) -> Binary:
    return lambda self, other: function(other, self)


def _equality(compare: Function) -> Binary:
    def method(self: LoDTensor, other: TensorLike | None) -> LoDTensor | NotImplementedType:
        return NotImplemented if other is None or isinstance(other, str) else compare(self, other)

    return method


def _transpose(self: LoDTensor, *axes: int | Sequence[int] | None) -> LoDTensor:
    """The axes come in one argument or in several."""
    is_one = len(axes) == 1 and not isinstance(axes[0], int)
    return transpose(self, axes[0] if is_one else axes or None)  # type: ignore[arg-type]


def _matrix_transpose(self: LoDTensor) -> LoDTensor:
    return self.T if self.ndim == 2 else swapaxes(self, -1, -2)


def _flat_index(kind: str) -> Method:
    return lambda self, axis=None, keepdims=False: reduce.flat_index(kind, self, axis, keepdims)


LoDTensor.mT = property(_matrix_transpose)  # type: ignore[assignment]
LoDTensor.T = property(transpose)  # type: ignore[assignment]
LoDTensor.astype, LoDTensor.copy, LoDTensor.reshape = cast, copy, reshape
LoDTensor.rows, LoDTensor._with_lod, LoDTensor.__getitem__ = rows, lod_reset, index
LoDTensor.transpose, LoDTensor.swapaxes, LoDTensor.squeeze = _transpose, swapaxes, squeeze
LoDTensor.ravel, LoDTensor.flatten, LoDTensor.diagonal = ravel, ravel, diagonal
LoDTensor.clip, LoDTensor.round = each.clip, each.around
LoDTensor.sum, LoDTensor.mean = reduce.sum, reduce.mean
LoDTensor.max, LoDTensor.min = reduce.amax, reduce.amin
LoDTensor.prod, LoDTensor.cumsum = reduce.prod, cumsum
LoDTensor.var, LoDTensor.std = reduce.var, reduce.std
LoDTensor.any, LoDTensor.all = reduce.some, reduce.every
LoDTensor.argmax, LoDTensor.argmin = _flat_index("argmax"), _flat_index("argmin")
LoDTensor.__neg__, LoDTensor.__abs__ = each.negative, each.absolute
LoDTensor.__invert__ = each.logical_not
LoDTensor.__add__, LoDTensor.__radd__ = each.add, _reflected(each.add)
LoDTensor.__sub__, LoDTensor.__rsub__ = each.subtract, _reflected(each.subtract)
LoDTensor.__mul__, LoDTensor.__rmul__ = each.multiply, _reflected(each.multiply)
LoDTensor.__truediv__, LoDTensor.__rtruediv__ = each.divide, _reflected(each.divide)
LoDTensor.__floordiv__, LoDTensor.__rfloordiv__ = each.floor_divide, _reflected(each.floor_divide)
LoDTensor.__mod__, LoDTensor.__rmod__ = each.remainder, _reflected(each.remainder)
LoDTensor.__pow__, LoDTensor.__rpow__ = each.power, _reflected(each.power)
LoDTensor.__matmul__, LoDTensor.__rmatmul__ = matmul, _reflected(matmul)
LoDTensor.__and__, LoDTensor.__rand__ = each.logical_and, _reflected(each.logical_and)
LoDTensor.__or__, LoDTensor.__ror__ = each.logical_or, _reflected(each.logical_or)
LoDTensor.__lt__, LoDTensor.__gt__ = each.less, _reflected(each.less)
LoDTensor.__le__, LoDTensor.__ge__ = each.less_equal, _reflected(each.less_equal)
LoDTensor.__eq__, LoDTensor.__ne__ = _equality(each.equal), _equality(each.not_equal)
