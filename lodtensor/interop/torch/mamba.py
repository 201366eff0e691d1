"""The selective scan of the `mamba_ssm` package, which ships only a CUDA kernel for it."""

import math

import torch

from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.torch.autograd import Bridge
from lodtensor.interop.torch.modes import uncompiled
from lodtensor.nn.mixers import Named, Pair, selective_scan
from lodtensor.nn.module import Generator
from lodtensor.ops.rowwise import size_of
from lodtensor.ops.values import constant


def _scan(weights: list[LoDTensor], given: tuple[Named, Named], rng: Generator) -> Pair:
    shared, rows = given
    start = constant(
        0, shared["A"].dtype, tuple(int(size_of(shared["A"], axis)) for axis in range(3))
    )
    return selective_scan(shared, rows, init=start, batch_first=True)


_bridge = Bridge(_scan)


def _require(name: str, x: torch.Tensor | None, *shapes: tuple[int, ...]) -> None:
    if x is not None and x.is_complex():
        raise TypeError(
            f"selective_scan_fn: {name} is complex, but only real values are supported."
        )
    if x is not None and x.shape not in shapes:
        raise ValueError(
            f"selective_scan_fn: {name} has shape {tuple(x.shape)}, but must be "
            f"{' or '.join(map(str, shapes))}. Channels come before time."
        )


@uncompiled
def selective_scan_fn(
    u: torch.Tensor,
    delta: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    D: torch.Tensor | None = None,
    z: torch.Tensor | None = None,
    delta_bias: torch.Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """`mamba_ssm`'s function of this name, with gradients. It computes in float32 or float64.

    u, delta and z are (batch, dim, length); A is (dim, N); D and delta_bias are (dim,). B and C are
    (batch, N, length), (batch, groups, N, length) or (dim, N). The last state is (batch, dim, N).
    """
    if u.dim() != 3 or A.dim() != 2:
        raise ValueError(
            f"selective_scan_fn: u has shape {tuple(u.shape)} and A has {tuple(A.shape)}, but they "
            "must be (batch, dim, length) and (dim, N)."
        )
    (batch, dim, length), size = u.shape, A.shape[1]
    _require("A", A, (dim, size))
    for name, each in {"u": u, "delta": delta, "z": z}.items():
        _require(name, each, (batch, dim, length))
    for name, each in {"D": D, "delta_bias": delta_bias}.items():
        _require(name, each, (dim,))
    groups = 1
    for name, each in {"B": B, "C": C}.items():
        own = each.shape[1] if each.dim() == 4 and each.shape[1] and not dim % each.shape[1] else 1
        _require(name, each, (batch, size, length), (batch, own, size, length), (dim, size))
        groups = math.lcm(groups, own)

    dtype, width = torch.promote_types(u.dtype, torch.float32), dim // groups
    x, dt = u.to(dtype), delta.to(dtype)
    dt = dt if delta_bias is None else dt + delta_bias.to(dtype)[:, None]
    dt = torch.nn.functional.softplus(dt) if delta_softplus else dt
    rows = {
        name: each.mT.reshape(batch, length, groups, 1, width)
        for name, each in (("u", x), ("dt", dt))
    }
    weights = {}
    for name, each in {"A": A.to(dtype), "B": B.to(dtype), "C": C.to(dtype)}.items():
        if each.dim() == 2:
            weights[name] = each.reshape(groups, width, size).mT
        else:
            each = (each if each.dim() == 4 else each[:, None]).permute(0, 3, 1, 2)
            rows[name] = each.repeat_interleave(groups // each.shape[2], 2)[..., None]
    y, last = _bridge([], (weights, rows), None)
    y = y.reshape(batch, length, dim).mT
    y = y if D is None else y + x * D.to(dtype)[:, None]
    y = (y if z is None else y * torch.nn.functional.silu(z.to(dtype))).to(u.dtype).contiguous()
    return (y, last.mT.reshape(batch, dim, size)) if return_last_state else y
