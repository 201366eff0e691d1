"""The int8 format of a product: how rows and weights become integers, and how those are summed.

A row x stands for `step * (u - zero)`, with u from 0 to 255, and a column of weights for
`scale * q`, with q from -127 to 127. Both lie as words of `TERMS` integers, so the tile runs over
words as it does over floats. The sums are exact, and so the same on every processor.
"""

from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from lodtensor.jit.cache import helper
from lodtensor.jit.cpu import target
from lodtensor.jit.cpu.machine import I32, I64, intrinsic, on_words
from lodtensor.jit.cpu.simd import emit_load, folded
from lodtensor.jit.foreign import (
    Builder,
    Context,
    LlvmType,
    NumbaType,
    Overload,
    Signature,
    Typing,
    Value,
    Values,
)
from lodtensor.jit.lanes import Lanes, call_llvm, splat
from lodtensor.jit.sizes import Dim

PACKED = np.dtype(np.int32)  # the dtype by which a product knows such weights
LANES = target.VECTOR_BYTES // 4
F32 = ir.FloatType()
WORDS, REALS = ir.VectorType(I32, LANES), ir.VectorType(F32, LANES)

# The instruction that sums four products of bytes. Without one, halves of words take their place.
_FOURS = {
    (64, "avx512vnni"): "llvm.x86.avx512.vpdpbusd.512",
    (32, "avxvnni"): "llvm.x86.avx512.vpdpbusd.256",
    (16, "dotprod"): "llvm.aarch64.neon.sdot.v4i32.v16i8",
}
_PAIRS = {
    (64, "avx512bw"): "llvm.x86.avx512.pmaddw.d.512",
    (32, "avx2"): "llvm.x86.avx2.pmadd.wd",
    (16, "sse2"): "llvm.x86.sse2.pmadd.wd",
}


def _instruction(choices: dict[tuple[int, str], str]) -> str:
    found = (choices.get((target.VECTOR_BYTES, feature)) for feature in target.FEATURES)
    return next(filter(None, found), "")


FOURS, PAIRS = _instruction(_FOURS), _instruction(_PAIRS)
TERMS = 4 if FOURS else 2
TERM = ir.IntType(32 // TERMS)
OFFSET = 128 if "sdot" in FOURS else 0  # Arm multiplies signed bytes, so u and zero are shifted

# The words of a column end with minus its sum, and its scale. Before a row's lie its step and zero.
SUM, SCALE, COLUMN_EXTRAS = range(3)
STEP_AT, ZERO_AT = -8, -4
MOST_DEPTH = 2**14  # far from overflow, and few enough for rows to fit the stack

ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
LEAST_STEP = 2.0**-120


@helper
def packed_depth(depth: Dim) -> Dim:
    return (depth + TERMS - 1) // TERMS + COLUMN_EXTRAS


def rounded(
    weights: NDArray[np.float32], axes: tuple[int, ...]
) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Integers, and a scale for those along `axes`. Rounding their product again gives both back.

    A scale has 16 bits, so that its products are exact. It is NaN if a weight is not finite.
    """
    with np.errstate(invalid="ignore"):
        fraction, exponent = np.frexp(np.abs(weights).max(axes, keepdims=True) / np.float32(127))
        scales = np.ldexp(np.rint(fraction * 2**16) / 2**16, exponent)
        scales = np.where(scales < LEAST_STEP, 0, scales) + (scales - scales)
        integers = np.rint(weights / np.where(scales, scales, 1))
        return np.nan_to_num(integers, copy=False).astype(np.int8), scales


def as_words(matrix: NDArray[np.float32]) -> NDArray[np.int32]:
    """A (depth, width) matrix with a row of words for each column."""
    (depth, width), (integers, scales) = matrix.shape, rounded(matrix.T, (1,))
    words = np.zeros((width, int(packed_depth(depth))), PACKED)
    words.view(f"i{4 // TERMS}")[:, :depth] = integers
    words[:, SUM - COLUMN_EXTRAS] = -integers.sum(axis=1, dtype=PACKED)
    words[:, SCALE - COLUMN_EXTRAS] = scales[:, 0].view(PACKED)
    return words


def add_products(builder: Builder, total: Value, row: Value, column: Value) -> Value:
    """In each lane, `total` plus the products of the terms of two words."""
    a, b = (builder.bitcast(each, ir.VectorType(TERM, TERMS * LANES)) for each in (row, column))
    if FOURS:
        return call_llvm(builder, FOURS, WORDS, total, a, b)
    if PAIRS:
        return builder.add(total, call_llvm(builder, PAIRS, WORDS, a, b))
    products = builder.mul(*(builder.sext(each, ir.VectorType(I32, 2 * LANES)) for each in (a, b)))
    for half in range(2):
        lanes = WORDS(list(range(half, 2 * LANES, 2)))
        total = builder.add(total, builder.shuffle_vector(products, products, lanes))
    return total


@intrinsic
def quantize_row(typing: Typing, out: NumbaType, row: NumbaType, depth: NumbaType) -> Overload:
    """Write a row's words at `out`, up to a whole vector, and its step and zero before them.

    If any of its values is not finite, the step is NaN.
    """

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> None:
        out, row, depth = values

        def at(offset: int, kind: LlvmType) -> Value:
            return builder.inttoptr(builder.add(out, I64(offset)), kind.as_pointer())

        def for_vectors(body: Callable[[Value, Value], None]) -> None:
            first, whole = (
                builder.inttoptr(row, REALS.as_pointer()),
                builder.udiv(depth, I64(LANES)),
            )
            with cgutils.for_range(builder, whole) as loop:
                body(loop.index, builder.load(builder.gep(first, [loop.index]), align=1))
            rest = builder.urem(depth, I64(LANES))
            with builder.if_then(builder.icmp_signed("!=", rest, I64(0))):
                body(whole, emit_load(builder, builder.gep(first, [whole]), REALS, rest))

        low, high = _range_of(builder, for_vectors)
        step = high * (1 / 254) - low * (1 / 254)  # the last level is room for rounding the zero
        is_tiny = step < LEAST_STEP
        factor = step.of(1) / is_tiny.select(1, step)
        shift = step.of(ROUNDER - OFFSET) - low * factor
        builder.store((is_tiny.select(0, step) + (step - step)).value, at(STEP_AT, F32))
        zero = builder.sub(builder.bitcast(shift.value, I32), builder.bitcast(F32(ROUNDER), I32))
        builder.store(zero, at(ZERO_AT, I32))
        factors, shifts = (Lanes(builder, splat(builder, x.value, LANES)) for x in (factor, shift))
        terms = ir.VectorType(TERM, LANES)

        def write(index: Value, vector: Value) -> None:
            # Not every processor fuses a multiply-add, so none may here.
            bits = builder.bitcast((Lanes(builder, vector) * factors + shifts).value, WORDS)
            builder.store(builder.trunc(bits, terms), builder.gep(at(0, terms), [index]), align=1)

        for_vectors(write)

    return on_words(3, types.void), lower


def _range_of(builder: Builder, for_vectors: Callable[..., None]) -> list[Lanes]:
    """The least and the greatest of zero and a row. As integers, a NaN is beyond either end."""
    ends = {"umax": -(2**31), "smax": 0}
    found = {name: cgutils.alloca_once_value(builder, WORDS(end)) for name, end in ends.items()}

    def larger(name: str) -> Callable[[Value, Value], Value]:
        return lambda a, b: call_llvm(builder, f"llvm.{name}.v{LANES}i32", WORDS, a, b)

    def widen(_: Value, vector: Value) -> None:
        for name, end in found.items():
            builder.store(larger(name)(builder.load(end), builder.bitcast(vector, WORDS)), end)

    for_vectors(widen)
    bits = (folded(builder, builder.load(end), larger(name)) for name, end in found.items())
    return [Lanes(builder, builder.bitcast(each, F32)) for each in bits]
