"""Products outside the time loop, by cuBLAS."""

from collections.abc import Callable, Iterator

import cupy
import numpy as np

from lodtensor.jit import sizes, views
from lodtensor.jit.plan import Buffer, DType, Load, Nest, Product, Store, View
from lodtensor.jit.sizes import Dim

_FACTORS = {np.dtype(each): np.array([0, 1], each) for each in (np.float32, np.float64)}


def _copy(source: View, target: View) -> Nest:
    return Nest(target.shape, [Load(source), Store(target, 0)])


def _pitch(view: View, is_transposed: bool) -> Dim | None:
    """The distance between the rows of matrices, or their columns, if cuBLAS can read them so."""
    outer, inner = (-1, -2) if is_transposed else (-2, -1)
    if view.shape[inner] != 1 and view.strides[inner] != 1:
        return None
    pitch = view.shape[inner] if view.shape[outer] == 1 else view.strides[outer]
    are_apart = sizes.never_negative(pitch - view.shape[inner])
    return pitch if are_apart and sizes.never_negative(view.strides[0]) else None


def prepared(product: Product) -> Iterator[Nest | Product]:
    """Copies, and then a product of stacks that cuBLAS can read, which starts from its result."""
    out, x, start = (
        view and views.broadcast(view, (1, *view.shape)[-3:])
        for view in (product.out, product.x, product.start)
    )
    assert out is not None
    assert x is not None
    if _pitch(x, False) is None and _pitch(x, True) is None:
        yield _copy(x, x := views.dense(Buffer(x.dtype, sizes.product(x.shape)), x.shape))
    if start:
        yield _copy(start, out)
    yield Product(out, x, product.weights, start and out)


def dimensions(product: Product) -> list[Dim]:
    """The arguments of `multiplier`'s function that follow the addresses."""
    out, x, weights = product.out, product.x, product.weights
    (count, rows, width), depth = out.shape, x.shape[2]
    is_transposed = _pitch(x, False) is None
    pitches = (
        weights.shape[-1] // sizes.most(depth, 1),
        _pitch(x, is_transposed),
        _pitch(out, False),
    )
    steps = weights.strides[0], x.strides[0], out.strides[0]
    flags = int(is_transposed), int(product.start is not None)
    return [count, rows, width, depth, *flags, *sizes.as_dims(pitches), *steps]


def multiplier(dtype: DType) -> Callable[..., None]:
    """cuBLAS goes by columns, so it computes the transpose of the result: weights.T @ x.T."""
    cublas, handle = cupy.cuda.cublas, cupy.cuda.get_cublas_handle
    gemm = cublas.sgemmStridedBatched if dtype == np.float32 else cublas.dgemmStridedBatched
    zero = _FACTORS[dtype].ctypes.data
    one = zero + dtype.itemsize

    def multiply(w: int, x: int, out: int, *rest: int) -> None:
        count, rows, width, depth, is_transposed, adds, a, b, c, step_w, step_x, step_out = rest
        if count and rows and width:
            factors = w, max(a, width), step_w, x, b or 1, step_x
            result = one if adds else zero, out, c, step_out
            gemm(handle(), 0, is_transposed, width, rows, depth, one, *factors, *result, count)

    return multiply
