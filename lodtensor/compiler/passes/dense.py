"""Rewrites of products outside any recurrence."""

from lodtensor.compiler.patterns import call
from lodtensor.compiler.rewriting import Graph, Replacement, Result, rewrite
from lodtensor.core.graph import Variable
from lodtensor.jit.sizes import is_static, is_unknown
from lodtensor.ops.convolution import Convolving
from lodtensor.ops.matmul import MatMulOp


@rewrite(lambda product, x, w, b: product(x @ w | call(Convolving, x, w)) + b)
def fuse_bias(
    graph: Graph,
    found: Variable,
    product: Result[MatMulOp | Convolving],
    x: Variable,
    w: Variable,
    b: Variable,
) -> Replacement:
    """Start the tile's sums from the bias."""
    fits = b.shape == product.shape[-1:] and b.dtype == product.dtype and is_static(b.shape)
    return product.op(x, w, b) if fits and graph.is_private(product) else None


def is_projection(product: Variable) -> bool:
    """Whether a product's other operands are a matrix and perhaps a bias, of known sizes."""
    others = product.operands[1:]
    is_known = all(is_static(each.shape) for each in others) and is_static(
        product.operands[0].shape[-1:]
    )
    return is_known and all(start.ndim == 1 for start in others[1:])


@rewrite(lambda: call(MatMulOp) | call(Convolving))
def pack_weights(graph: Graph, found: Result[MatMulOp | Convolving]) -> Replacement:
    """Make packing an op of its own, so that it can be folded."""
    is_known = not is_unknown(found.shape[-1])
    return found.op.with_packing(*found.operands) if is_known else None
