"""Rewrites of products outside any recurrence."""

from typing import Any

from lodtensor.compiler.patterns import call
from lodtensor.compiler.rewriting import Graph, rewrite
from lodtensor.compiler.rows import RowFunction
from lodtensor.core.graph import Variable
from lodtensor.core.tensor import LoDTensor
from lodtensor.ops.elementwise import KERNELS, ElementwiseOp
from lodtensor.ops.matmul import MatMulOp


@rewrite(lambda product, x, w, b: product(x @ w) + b)
def fuse_bias(graph: Graph, found: Any, product: Any, x: Variable, w: Variable, b: Variable) -> Any:
    """Start the tile's sums from the bias."""
    fits = b.shape == product.shape[-1:] and b.dtype == product.dtype and None not in b.shape
    return product.op(x, w, b) if fits and graph.is_private(product) else None


@RowFunction
def _activated(p: Any, x: LoDTensor) -> LoDTensor:
    function, transposed, weights = p
    return ElementwiseOp(function)(MatMulOp(transposed)(x, *weights))


def is_projection(product: Variable) -> bool:
    """Whether a product's other operands are a matrix and perhaps a bias, of known sizes."""
    others = product.operands[1:]
    is_known = all(None not in each.shape for each in others) and None not in product.row_shape[-1:]
    return is_known and all(start.ndim == 1 for start in others[1:])


@rewrite(lambda product: call(ElementwiseOp, product(MatMulOp)))
def fuse_activation(graph: Graph, found: Any, product: Any) -> Any:
    """Apply the activation while the product's rows are still in cache."""
    x, *weights = product.operands
    is_flat = x.ndim - x.levels == 2
    if found.op.function in KERNELS and is_flat and is_projection(product) and graph.kind(x):
        p = found.op.function, product.op.transposed, weights
        return _activated(p, x) if graph.is_private(product) else None
    return None
