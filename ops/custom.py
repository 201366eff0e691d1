"""`custom_vjp`: a function with a gradient rule of the user's own."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar

from lodtensor.core import tree
from lodtensor.core.active import recorder, watcher
from lodtensor.core.context import isolated, within
from lodtensor.core.forms import Tree
from lodtensor.core.graph import Recorder
from lodtensor.core.op import Op
from lodtensor.core.operands import as_operands
from lodtensor.core.program import Program
from lodtensor.core.shapes import shapes_agree
from lodtensor.core.stepping import PerSequence, Stepping, is_batched
from lodtensor.core.tensor import LoDTensor, Spec, TensorLike, as_tensor, is_float
from lodtensor.jit.sizes import user_line
from lodtensor.ops.broadcast import RepeatOp, unbroadcast
from lodtensor.ops.sequence.pool import expand_to
from lodtensor.ops.values import cast, stop_gradient, zeros_like

# (gradients of the results, arguments, residuals) -> gradients of the arguments
Rule = Callable[..., list[LoDTensor]]

# The functions whose `fwd` is running, which usually calls the function itself.
_running: ContextVar[tuple[object, ...]] = ContextVar("running", default=())


class CustomGradientOp(Op):
    """Its first `count` inputs as they are. `rule` gives the gradients of those that follow."""

    count: int
    rule: Rule

    is_native, is_cheap, lower_positions = True, True, Op.lower

    def infer(self, *inputs: LoDTensor) -> list[Spec]:
        return [y.spec for y in inputs[: self.count]]

    def forward(self, *inputs: LoDTensor) -> list[LoDTensor]:
        return list(inputs[: self.count])

    def gradients(
        self,
        wanted: Sequence[bool],
        d_out: list[LoDTensor | None],
        out: list[LoDTensor],
        *inputs: LoDTensor,
    ) -> list[LoDTensor | None]:
        whole = [zeros_like(y) if d is None else d for d, y in zip(d_out, out, strict=True)]
        # What the function captured gets its ordinary gradient, through the results.
        found = [*d_out, *self.rule(*whole, *inputs[self.count :])]
        return found + [None] * (len(inputs) - len(found))

    def __repr__(self) -> str:
        return "custom_vjp"


@isolated
def _recorded(
    rule: _Backward, inputs: Sequence[LoDTensor], is_step: bool
) -> tuple[Program, list[LoDTensor]]:
    """A rule as a Program, and what it captured. A step's serves all sequences at once."""
    watcher.set(None)
    with Recorder() as trace:
        given = [trace.input(x.spec, x.is_parameter) for x in inputs]
        if not is_step:
            return trace.program(given, rule(*given)), list(trace.captured)
        with Stepping(given[0], RepeatOp(), expand_to) as step:
            found = rule(*[step.wrap(x) if is_batched(x) else x for x in given])
            batches = [step.batch(d) if is_float(d) else step.unwrap(d) for d in found]
        program = trace.program(given, list(map(unbroadcast, batches, given[rule.results :])))
    if any(isinstance(x, PerSequence) for x in trace.captured):
        raise TypeError(
            f"{user_line()}: custom_vjp: bwd captures a value of the step. Return it from fwd, "
            "among the residuals."
        )
    return program, list(trace.captured)


class CustomVJP(tree.Wrapper):
    """A function with a gradient rule. See `custom_vjp`."""

    parts = ("function", "nondiff_argnums", "fwd", "bwd")

    def __init__(
        self,
        function: Callable[..., Tree],
        nondiff_argnums: Sequence[int] = (),
        fwd: Callable[..., Tree] | None = None,
        bwd: Callable[..., Tree] | None = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.nondiff_argnums = function, tuple(sorted(nondiff_argnums))
        self.fwd, self.bwd = fwd, bwd

    def defvjp(self, fwd: Callable[..., Tree], bwd: Callable[..., Tree]) -> None:
        """`fwd(*args)` returns (result, residuals); `bwd(residuals, d_result)`, the gradients."""
        self.fwd, self.bwd = fwd, bwd

    def __call__(self, *args: object, **kwargs: object) -> Tree:
        if self.fwd is None or self.bwd is None:
            raise TypeError(
                f"{user_line()}: custom_vjp: call .defvjp(fwd, bwd) before the function."
            )
        bound = inspect.signature(self.function).bind(*args, **kwargs)
        bound.apply_defaults()
        if bound.kwargs:
            raise TypeError(f"{user_line()}: custom_vjp: {list(bound.kwargs)} must be positional.")
        args, fixed = bound.args, self.nondiff_argnums
        leaves, structure = tree.flatten(tuple(x for at, x in enumerate(args) if at not in fixed))
        primals = as_operands(leaves)
        is_seen = recorder.get() or watcher.get() or any(x.trace for x in primals)
        if not is_seen or self.function in _running.get():
            return self.function(*args)
        cut = [
            stop_gradient(x) if is_float(x) else leaf
            for x, leaf in zip(primals, leaves, strict=True)
        ]
        own = iter(tree.unflatten(structure, cut))
        given = [x if at in fixed else next(own) for at, x in enumerate(args)]
        pair = within(_running, (*_running.get(), self.function), self.fwd, *given)
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise TypeError(f"{user_line()}: custom_vjp: fwd must return (result, residuals).")
        (results, of_result), (residuals, of_residuals) = map(tree.flatten, pair)
        bwd = functools.partial(self.bwd, *[args[at] for at in fixed])
        rule = _Backward(bwd, len(results), len(primals), of_result, structure, of_residuals)
        inputs = as_operands([*results, *primals, *residuals])
        return tree.unflatten(of_result, rule.attached(inputs))

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Tree]:
        return self if instance is None else functools.partial(self, instance)


@dataclasses.dataclass(frozen=True, eq=False)
class _Backward:
    """A user's `bwd` as a `Rule`."""

    bwd: Callable[..., Tree]
    results: int
    primals: int
    of_result: tree.Structure
    of_primals: tree.Structure
    of_residuals: tree.Structure

    def __call__(self, *inputs: LoDTensor) -> list[LoDTensor]:
        end = self.results + self.primals
        residuals = tree.unflatten(self.of_residuals, inputs[end:])
        found = self.bwd(residuals, tree.unflatten(self.of_result, inputs[: self.results]))
        primals = inputs[self.results : end]
        arguments = tree.unflatten(self.of_primals, primals)
        if not isinstance(found, tuple | list) or len(found) != len(arguments):
            raise TypeError(
                f"{user_line()}: custom_vjp: bwd must return a tuple of {len(arguments)}, with a "
                "gradient or None for each argument. One alone is written (gradient,)."
            )
        gradients = []
        for at, (argument, gradient) in enumerate(zip(arguments, found, strict=True)):
            leaves, structure = tree.flatten(argument)
            what = f"custom_vjp: bwd's gradient {at}"
            is_zero = gradient is None or not leaves
            given = [None] * len(leaves) if is_zero else tree.leaves_like(structure, gradient, what)
            gradients += [_fitted(d, x, what) for d, x in zip(given, leaves, strict=True)]
        return gradients

    def attached(self, inputs: list[LoDTensor]) -> list[LoDTensor]:
        """The results, with this rule. A trace holds it as a Program, which fuses like the rest."""
        if not (recorder.get() and self.results):
            return CustomGradientOp(self.results, self)(*inputs)
        step = next((x.trace for x in inputs if isinstance(x, PerSequence)), None)
        if isinstance(step, Stepping):
            inputs = [
                *map(step.batch, inputs[: self.results]),
                *map(step.unwrap, inputs[self.results :]),
            ]
        program, captured = _recorded(self, inputs, step is not None)
        results = CustomGradientOp(self.results, program)(*inputs, *captured)
        return step.wrap(results) if isinstance(step, Stepping) else results


def _fitted(gradient: TensorLike | None, x: LoDTensor, what: str) -> LoDTensor:
    if gradient is None or not is_float(x):
        return zeros_like(x) if is_float(x) else x  # nothing asks for that of an integer
    if not shapes_agree((d := as_tensor(gradient)).shape, x.shape):
        raise ValueError(
            f"{user_line()}: {what} has shape {d.shape}, but the argument has {x.shape}."
        )
    return cast(d, x.dtype)


def custom_vjp(function: Callable[..., Tree], nondiff_argnums: Sequence[int] = ()) -> CustomVJP:
    """Give a function a gradient rule of your own, as in JAX. In a step, both directions fuse.

    `bwd` gets the arguments in `nondiff_argnums` first, and returns no gradient for them.

    >>> spike = custom_vjp(lambda v: (v > 0).astype(v.dtype))
    >>> spike.defvjp(lambda v: (spike(v), v), lambda v, d: (d / (1 + abs(v)) ** 2,))
    >>> lt.grad(lambda v: spike(v).sum())(np.array([0.0, 1.0])).data
    array([1.  , 0.25])
    """
    return CustomVJP(function, nondiff_argnums)
