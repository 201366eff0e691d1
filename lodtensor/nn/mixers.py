"""Mamba, Mamba-2 and the gated delta rule, with the weight names of the `transformers` package."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from lodtensor.compiler.cell import Cell
from lodtensor.compiler.dispatch import Dispatcher
from lodtensor.core.parameter import Parameter
from lodtensor.core.shapes import agree, shapes_agree
from lodtensor.core.stepping import PerSequence
from lodtensor.core.tensor import LoDTensor, TensorLike, as_tensor
from lodtensor.nn.basic import Linear, RMSNorm
from lodtensor.nn.functions import rms_norm
from lodtensor.nn.module import Module, require_size, uniform, weights_of, with_width
from lodtensor.ops.elementwise import clip, exp, rsqrt, sigmoid, silu, softplus
from lodtensor.ops.join import concat, split
from lodtensor.ops.recurrent.layout import Layout
from lodtensor.ops.rowwise import size_of
from lodtensor.ops.shape import ReshapeOp
from lodtensor.ops.values import cast, constant, float_type

Seed = np.random.Generator | int | None
Pair = tuple[LoDTensor, LoDTensor]
Named = dict[str, LoDTensor]
Shapes = Mapping[str, tuple[int, ...]]
Options = dict[str, Any]  # keyword arguments of a constructor
Scan = Callable[[Cell, object, object], LoDTensor]  # (cell, p, x) -> outputs


@Cell
def causal_conv(taps: LoDTensor, x: LoDTensor, past: LoDTensor) -> Pair:
    """Each channel's weighted sum over its last inputs. `past` is (taps - 1, channels)."""
    y = sum((taps[at] * row for at, row in enumerate(past)), taps[-1] * x)
    return y, concat([past[1:], x[None]], 0)


@Cell
def selective_scan(p: Named, x: Named, h: LoDTensor) -> Pair:
    """h is (..., state size, channels). A, B, C, dt and u broadcast to it, and may be in p or x."""
    a, b, c, dt, u = map((p | x).__getitem__, ("A", "B", "C", "dt", "u"))
    h = exp(dt * a) * h + b * (dt * u)
    return (c * h).sum(-2), h


@Cell
def gated_delta_rule(p: None, x: tuple[LoDTensor, ...], h: LoDTensor) -> Pair:
    """h is (..., key size, value size). q and k are columns, and v is a row."""
    q, k, v, decay, beta = x
    h = decay * h
    h = h + k * (beta * (v - (k * h).sum(-2, keepdims=True)))
    return (q * h).sum(-2), h


def _shaped(x: LoDTensor, *sizes: int, axes: int = 1) -> LoDTensor:
    """x with its last axes as these."""
    return ReshapeOp(axes, sizes)(x)


class MixerState(NamedTuple):
    """Both have a row for each sequence."""

    conv: LoDTensor  # the convolution's last inputs, oldest first: (B, conv_kernel - 1, channels)
    memory: LoDTensor


class DepthwiseWeights(Module):
    """Those of a PyTorch `Conv1d` with a group for each channel."""

    def __init__(
        self, channels: int, kernel: int, bias: bool, dtype: DTypeLike, rng: np.random.Generator
    ) -> None:
        self.weight = uniform(
            rng, (channels, 1, require_size("conv_kernel", kernel, 2)), kernel, dtype
        )
        self.bias = uniform(rng, (channels,), kernel, dtype) if bias else None


def _through(
    mixer: Mixer, x: TensorLike, state: MixerState | None, is_step: bool
) -> tuple[LoDTensor, MixerState]:
    x = mixer.checked_input(x, is_step)
    starts, finals = iter(mixer.starts(state, x, is_step)), []

    def scan(cell: Cell, p: object, rows: object) -> LoDTensor:
        options = {"init" if state is None else "state": next(starts)}
        run: Callable[..., Pair] = (
            cell.step if is_step else partial(cell, batch_first=mixer.batch_first)
        )
        y, last = run(p, rows, **options)
        finals.append(last)
        return y

    return mixer.mix(x, scan), MixerState(*finals)


_dispatcher = Dispatcher(_through)


class Mixer(Module):
    """The base of the blocks: projections around a short convolution and a matrix of state."""

    conv1d: DepthwiseWeights
    out_proj: Linear
    memory_shape: tuple[int, ...]
    batch_first: bool

    def mix(self, x: LoDTensor, scan: Scan) -> LoDTensor:
        """The block's equations. They scan twice: in `convolved`, and then for the memory."""
        raise NotImplementedError

    @classmethod
    def arguments(cls, shapes: Shapes, options: Options) -> Options:
        """What the shapes of a state dict tell the constructor."""
        raise NotImplementedError

    @classmethod
    def from_state_dict(cls, state: Mapping[str, TensorLike], **options: object) -> Self:
        """A block with the weights of a mixer. `options` are what their shapes do not tell."""
        arrays = {name: weights_of(value) for name, value in state.items()}
        shapes = {name: each.shape for name, each in arrays.items()}
        try:
            inferred = cls.arguments(shapes, options) | {
                "hidden_size": shapes["out_proj.weight"][0],
                "conv_kernel": shapes["conv1d.weight"][-1],
                "dtype": float_type(*(each.dtype for each in arrays.values())),
            }
        except (KeyError, IndexError, ValueError, ZeroDivisionError) as error:
            problem = f"lacks {error}" if isinstance(error, KeyError) else "has other shapes"
            raise ValueError(
                f"{cls.__name__}: the state dict {problem}. It has {dict([*shapes.items()][:12])}. "
                "Pass that of one mixer of this kind, with no prefix on its names."
            ) from None
        block = cls(**inferred | options)
        block.load_state_dict(arrays)
        return block

    def __call__(
        self, x: TensorLike, state: MixerState | None = None
    ) -> tuple[LoDTensor, MixerState]:
        """The output, shaped like x, and the state from which the next chunk goes on.

        x is ragged, or dense (B, T, D) as in `transformers`. The state is zero at first.
        """
        x = with_width(as_tensor(x), len(self.out_proj.weight))
        return _dispatcher(_through, self, x, state, False)

    def step(self, x: TensorLike, state: MixerState | None = None) -> tuple[LoDTensor, MixerState]:
        """One step of each of B streams: x is (B, D), and the state is as in a call."""
        return _dispatcher(_through, self, as_tensor(x), state, True)

    @property
    def dtype(self) -> np.dtype:
        return self.out_proj.weight.dtype

    def convolved(self, x: LoDTensor, scan: Scan) -> LoDTensor:
        y, bias = scan(causal_conv, self.conv1d.weight[:, 0].T, x), self.conv1d.bias
        return silu(y if bias is None else y + bias)

    def checked_input(self, given: TensorLike, is_step: bool) -> LoDTensor:
        x, width = cast(given, self.dtype), self.out_proj.weight.shape[0]
        axes = 3 - is_step - isinstance(x, PerSequence)
        fits = len(x.row_shape) == 1 and not is_step if x.levels else x.ndim == axes
        if not (fits and agree(x.shape[-1], width)):
            wanted = f"(B, {width})" if is_step else f"ragged (B, None, {width}) or dense and 3-D"
            raise ValueError(
                f"{type(self).__name__}{'.step' * is_step}: x has shape {x.shape}, but must be "
                f"{wanted}. A call takes whole sequences, and .step one row of each."
            )
        return x

    def starts(self, state: MixerState | None, x: LoDTensor, is_step: bool) -> list[LoDTensor]:
        channels, kernel = size_of(self.conv1d.weight, 0), size_of(self.conv1d.weight, 2)
        shapes = (kernel - 1, channels), self.memory_shape
        if state is None:
            return [constant(0, self.dtype, shape) for shape in shapes]
        dense = "step" if is_step else "batch_major" if self.batch_first else "time_major"
        batch = () if isinstance(x, PerSequence) else (Layout.of(x, dense).batch(x),)
        parts = [
            cast(each, self.dtype)
            for each in (state if isinstance(state, tuple | list) else [state])
        ]
        found, wanted = [each.shape for each in parts], [batch + shape for shape in shapes]
        if len(found) != 2 or not all(map(shapes_agree, found, wanted)):
            raise ValueError(
                f"{type(self).__name__}: the state has shapes {found}, but must be the pair that a "
                f"call returns, of shapes {wanted}."
            )
        return parts


def _time_step_bias(count: int, dtype: DTypeLike, rng: np.random.Generator) -> Parameter:
    """Its softplus is spread from 0.001 to 0.1, as in the Mamba papers."""
    return Parameter(np.log(np.expm1(10 ** rng.uniform(-3, -1, count))).astype(dtype))


def _quotient(total: int, name: str, parts: int, what: str) -> int:
    if total % require_size(name, parts):
        raise ValueError(f"{name} is {parts}, but must divide {what}, which is {total}.")
    return total // parts


def _inner_size(hidden_size: int, expand: float) -> int:
    return require_size(
        "expand * hidden_size", round(expand * require_size("hidden_size", hidden_size))
    )


def _common_arguments(shapes: Shapes) -> Options:
    hidden, inner = shapes["out_proj.weight"]
    biases = {"use_bias": "in_proj.bias" in shapes, "use_conv_bias": "conv1d.bias" in shapes}
    return {"expand": inner / hidden, **biases}


class Mamba(Mixer):
    """The mixer of Gu and Dao (2023): `MambaMixer`. Its memory is (B, state_size, channels).

    >>> layer, x = Mamba(8, rng=0), lt.LoDTensor.from_lengths(np.ones((5, 8)), [2, 3])
    >>> y, state = layer(x)
    >>> y.shape, layer.step(np.ones((2, 8)), state)[0].shape
    ((2, None, 8), (2, 8))
    """

    def __init__(
        self,
        hidden_size: int,
        state_size: int = 16,
        *,
        expand: float = 2,
        conv_kernel: int = 4,
        time_step_rank: int | None = None,
        use_bias: bool = False,
        use_conv_bias: bool = True,
        batch_first: bool = True,
        dtype: DTypeLike = np.float32,
        rng: Seed = None,
    ) -> None:
        inner, rng = _inner_size(hidden_size, expand), np.random.default_rng(rng)
        rank = math.ceil(hidden_size / 16) if time_step_rank is None else time_step_rank
        rank, state_size = (
            require_size("time_step_rank", rank),
            require_size("state_size", state_size),
        )
        self.memory_shape, self.batch_first = (state_size, inner), bool(batch_first)
        self.in_proj = Linear(hidden_size, 2 * inner, use_bias, dtype=dtype, rng=rng)
        self.conv1d = DepthwiseWeights(inner, conv_kernel, use_conv_bias, dtype, rng)
        self.x_proj = Linear(inner, rank + 2 * state_size, False, dtype=dtype, rng=rng)
        self.dt_proj = Linear(rank, inner, dtype=dtype, rng=rng)
        self.dt_proj.bias = _time_step_bias(inner, dtype, rng)
        self.A_log = Parameter(np.log(np.tile(np.arange(state_size, dtype=dtype) + 1, (inner, 1))))
        self.D = Parameter(np.ones(inner, dtype))
        self.out_proj = Linear(inner, hidden_size, use_bias, dtype=dtype, rng=rng)

    @classmethod
    def arguments(cls, shapes: Shapes, options: Options) -> Options:
        rank, size = shapes["dt_proj.weight"][1], shapes["A_log"][1]
        return _common_arguments(shapes) | {"time_step_rank": rank, "state_size": size}

    def mix(self, x: LoDTensor, scan: Scan) -> LoDTensor:
        size, rank = self.memory_shape[0], size_of(self.dt_proj.weight, 1)
        u, gate = split(self.in_proj(x), 2)
        u = self.convolved(u, scan)
        dt, b, c = split(self.x_proj(u), [rank, size, size])
        rows = {"u": u, "dt": softplus(self.dt_proj(dt)), "B": b[..., None], "C": c[..., None]}
        y = scan(selective_scan, {"A": -exp(self.A_log.T)}, rows)
        return self.out_proj((y + self.D * u) * silu(gate))


class Mamba2(Mixer):
    """The mixer of Dao and Gu (2024): `Mamba2Mixer`.

    Its memory is (B, n_groups, heads in a group, state_size, head_dim). A state dict does not
    record `n_groups`, `eps` or `time_step_limit`.
    """

    def __init__(
        self,
        hidden_size: int,
        state_size: int = 128,
        *,
        head_dim: int = 64,
        n_groups: int = 1,
        expand: float = 2,
        conv_kernel: int = 4,
        use_bias: bool = False,
        use_conv_bias: bool = True,
        eps: float = 1e-5,
        time_step_limit: tuple[float, float] = (0.0, math.inf),
        batch_first: bool = True,
        dtype: DTypeLike = np.float32,
        rng: Seed = None,
    ) -> None:
        inner, rng = _inner_size(hidden_size, expand), np.random.default_rng(rng)
        heads = _quotient(inner, "head_dim", head_dim, "expand * hidden_size")
        in_group = _quotient(heads, "n_groups", n_groups, "the number of heads")
        self.memory_shape = n_groups, in_group, require_size("state_size", state_size), head_dim
        self.min_step, self.max_step = map(float, time_step_limit)
        self.batch_first, channels = bool(batch_first), inner + 2 * n_groups * state_size
        self.in_proj = Linear(hidden_size, inner + channels + heads, use_bias, dtype=dtype, rng=rng)
        self.conv1d = DepthwiseWeights(channels, conv_kernel, use_conv_bias, dtype, rng)
        self.dt_bias = _time_step_bias(heads, dtype, rng)
        self.A_log = Parameter(np.log(np.arange(heads, dtype=dtype) + 1))
        self.D, self.norm = Parameter(np.ones(heads, dtype)), RMSNorm(inner, eps, dtype=dtype)
        self.out_proj = Linear(inner, hidden_size, use_bias, dtype=dtype, rng=rng)

    @classmethod
    def arguments(cls, shapes: Shapes, options: Options) -> Options:
        (inner,), (heads,) = shapes["norm.weight"], shapes["D"]
        size = (shapes["conv1d.weight"][0] - inner) // (2 * max(options.get("n_groups", 1), 1))
        return _common_arguments(shapes) | {"head_dim": inner // heads, "state_size": size}

    def mix(self, x: LoDTensor, scan: Scan) -> LoDTensor:
        groups, heads, size, width = self.memory_shape
        inner, shared = groups * heads * width, groups * size
        gate, mixed, dt = split(self.in_proj(x), [inner, inner + 2 * shared, groups * heads])
        u, b, c = split(self.convolved(mixed, scan), [inner, shared, shared])
        dt = clip(softplus(dt + self.dt_bias), self.min_step, self.max_step)
        a, dt = (_shaped(each, groups, heads, 1, 1) for each in (-exp(self.A_log), dt))
        b, c = (_shaped(each, groups, 1, size, 1) for each in (b, c))
        u = _shaped(u, groups, heads, width)
        y = scan(selective_scan, {"A": a}, {"u": u[..., None, :], "dt": dt, "B": b, "C": c})
        y = _shaped(y + _shaped(self.D, groups, heads, 1) * u, groups, heads * width, axes=3)
        y = rms_norm(y * _shaped(silu(gate), groups, heads * width), eps=self.norm.eps)
        return self.out_proj(_shaped(y, inner, axes=2) * self.norm.weight)


class GatedDeltaNet(Mixer):
    """The mixer of Yang, Kautz and Hatamizadeh (2024): `Qwen3NextGatedDeltaNet`.

    Its memory is (B, num_k_heads, value heads for each, head_k_dim, head_v_dim). A state dict does
    not record `eps` or `num_k_heads`. By default, heads of keys are taken to be as wide as those of
    values, as in Qwen3-Next, and where they cannot be, to be one.
    """

    def __init__(
        self,
        hidden_size: int,
        num_v_heads: int = 4,
        head_v_dim: int = 32,
        *,
        num_k_heads: int | None = None,
        head_k_dim: int | None = None,
        conv_kernel: int = 4,
        eps: float = 1e-6,
        batch_first: bool = True,
        dtype: DTypeLike = np.float32,
        rng: Seed = None,
    ) -> None:
        heads, width = (
            require_size("num_v_heads", num_v_heads),
            require_size("head_v_dim", head_v_dim),
        )
        groups = heads if num_k_heads is None else num_k_heads
        size = require_size("head_k_dim", width if head_k_dim is None else head_k_dim)
        self.memory_shape = (
            groups,
            _quotient(heads, "num_k_heads", groups, "num_v_heads"),
            size,
            width,
        )
        keys, values, rng = groups * size, heads * width, np.random.default_rng(rng)
        self.batch_first, hidden_size = bool(batch_first), require_size("hidden_size", hidden_size)
        self.in_proj_qkvz = Linear(hidden_size, 2 * (keys + values), False, dtype=dtype, rng=rng)
        self.in_proj_ba = Linear(hidden_size, 2 * heads, False, dtype=dtype, rng=rng)
        self.conv1d = DepthwiseWeights(2 * keys + values, conv_kernel, False, dtype, rng)
        self.dt_bias = _time_step_bias(heads, dtype, rng)
        self.A_log = Parameter(np.log(rng.uniform(0.01, 16, heads)).astype(dtype))
        self.norm = RMSNorm(width, eps, dtype=dtype)
        self.out_proj = Linear(values, hidden_size, False, dtype=dtype, rng=rng)

    @classmethod
    def arguments(cls, shapes: Shapes, options: Options) -> Options:
        (heads,), (width,) = shapes["A_log"], shapes["norm.weight"]
        keys = shapes["in_proj_qkvz.weight"][0] // 2 - heads * width
        groups = keys // options.get("head_k_dim", width)
        fits = groups and not (keys % options.get("head_k_dim", width) or heads % groups)
        groups = options.get("num_k_heads") or (groups if fits else 1)
        return {
            "num_v_heads": heads,
            "head_v_dim": width,
            "num_k_heads": groups,
            "head_k_dim": keys // groups,
        }

    def mix(self, x: LoDTensor, scan: Scan) -> LoDTensor:
        groups, heads, size, width = self.memory_shape
        sizes = [size, size, heads * width]
        *qkv, gate = split(_shaped(self.in_proj_qkvz(x), groups, -1), [*sizes, heads * width])
        mixed = self.convolved(concat(_shaped(each, -1, axes=2) for each in qkv), scan)
        q, k, v = split(mixed, [groups * each for each in sizes])
        q, k = (_unit(_shaped(each, groups, 1, size))[..., None] for each in (q, k))
        b, a = split(_shaped(self.in_proj_ba(x), groups, 2 * heads, 1, 1), 2, -3)
        rate, bias = (_shaped(each, groups, heads, 1, 1) for each in (self.A_log, self.dt_bias))
        decay, v = exp(-exp(rate) * softplus(a + bias)), _shaped(v, groups, heads, 1, width)
        y = scan(gated_delta_rule, None, (q * size**-0.5, k, v, decay, sigmoid(b)))
        return self.out_proj(_shaped(self.norm(y) * silu(_shaped(gate, heads, width)), -1, axes=3))


def _unit(x: LoDTensor) -> LoDTensor:
    return x * rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)
