"""The translation of LinearAttention: a cell whose state is a matrix for each head."""

from collections.abc import Mapping

from lodtensor.compiler.cell import Cell
from lodtensor.core.shapes import agree, shapes_agree
from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.onnx.reading import Node
from lodtensor.interop.onnx.shapes import filled, sizes
from lodtensor.interop.onnx.table import translates
from lodtensor.ops import reduce
from lodtensor.ops.elementwise import exp
from lodtensor.ops.join import stack

# Whether each takes a decay, and a beta.
RULES = {
    "linear": (False, False),
    "gated": (True, False),
    "delta": (False, True),
    "gated_delta": (True, True),
}


@Cell
def _step(
    keeps_states: bool, x: Mapping[str, LoDTensor], state: LoDTensor
) -> tuple[list[LoDTensor], LoDTensor]:
    """The state is (heads, K, V), and the queries are (heads, queries for each, K)."""
    key, update = x["key"][..., None], x["value"]
    if "decay" in x:
        state = state * exp(x["decay"])[..., None]
    if "beta" in x:
        update = x["beta"] * (update - reduce.sum(state * key, -2))
    state = state + key * update[:, None]
    queries = range(sizes(x["query"])[1])
    y = stack([reduce.sum(state * x["query"][:, at, :, None], -2) for at in queries], 1)
    return [y, state] if keeps_states else [y], state


def _heads(name: str, x: LoDTensor, like: LoDTensor, count: int, copies: int = 1) -> LoDTensor:
    """(B, T, count * width) -> (B, T, count * copies, width)."""
    is_sound = x.ndim == 3 and shapes_agree(x.shape[:2], like.shape[:2])
    if not (is_sound and agree(sizes(x)[2] % count, 0)):
        raise ValueError(f"{name} has shape {x.shape}, but must be (B, T, {count} heads * width).")
    width = int(sizes(x)[2]) // count
    x = stack([x.reshape(*sizes(like)[:2], count, width)] * copies, -2)
    return x.reshape(*sizes(like)[:2], count * copies, width)


@translates("LinearAttention")
def linear_attention(
    query: LoDTensor,
    key: LoDTensor,
    value: LoDTensor,
    state: LoDTensor | None = None,
    decay: LoDTensor | None = None,
    beta: LoDTensor | None = None,
    *,
    node: Node,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
) -> list[LoDTensor]:
    """`chunk_size` is a hint, which changes no result."""
    if RULES.get(update_rule) != (decay is not None, beta is not None):
        raise ValueError(
            f"update_rule is {update_rule!r}, but must be one of {list(RULES)}, with a decay just "
            "if it is gated and a beta just if it is a delta rule."
        )
    heads, counts = v_num_heads or kv_num_heads, (q_num_heads, kv_num_heads, v_num_heads)
    is_grouped = min(q_num_heads, kv_num_heads, heads) > 0 and not q_num_heads % kv_num_heads
    if not is_grouped or heads % kv_num_heads or (v_num_heads and q_num_heads != kv_num_heads):
        raise ValueError(f"the numbers of query, key and value heads {counts} do not fit.")
    copies, (batch, steps, *_) = heads // kv_num_heads, sizes(query)
    x = {"key": _heads("key", key, query, kv_num_heads, copies)}
    x["value"] = _heads("value", value, query, heads)
    depth, width = sizes(x["key"])[3], sizes(x["value"])[3]
    queries = _heads("query", query, query, q_num_heads, copies) * (scale or depth**-0.5)
    x["query"] = queries.reshape(batch, steps, heads, q_num_heads // kv_num_heads, depth)
    if decay is not None:
        x["decay"] = _heads("decay", decay, query, heads)
    if beta is not None:
        x["beta"] = _heads("beta", beta, query, 1 if int(sizes(beta)[-1]) == 1 else heads)
    shape = batch, heads, depth, width
    if state is not None and not shapes_agree(state.shape, shape):
        raise ValueError(f"past_state has shape {state.shape}, but must have {shape}.")
    start = filled(0, query.dtype, shape) if state is None else state
    (y, *states), last = _step(any(node.outputs[2:]), x, start, batch_first=True)
    return [y.reshape(batch, steps, q_num_heads * copies * width), last, *states]
