"""`grad`, `value_and_grad` and `vjp`, over trees of tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from lodtensor.core import hidden, tree
from lodtensor.core import lod as lods
from lodtensor.core.advice import explaining_numpy_calls
from lodtensor.core.gradients import handed_over
from lodtensor.core.op import as_operand
from lodtensor.core.shapes import shapes_agree
from lodtensor.core.tape import Tape, snapshot
from lodtensor.core.tensor import LoDTensor, as_tensor, is_float
from lodtensor.ops.levels import lod_reset
from lodtensor.ops.values import constant, zeros_like


class _Differentiation:
    """One run of a function on a tape."""

    def __init__(
        self, function: Callable[..., Any], primals: Sequence[Any], has_aux: bool, is_deferred: bool
    ) -> None:
        parts = [tree.flatten(primal, numbers=(float,)) for primal in primals]
        for primal, (own, _) in zip(primals, parts, strict=True):
            _require_differentiable(primal, own)
        leaves, self.structure = tree.joined(parts)
        self.is_deferred = is_deferred  # whether the caller gets results before the gradient
        for _, structure in parts:
            hidden.require_none(structure, leaves, "grad")
        with Tape(snapshots=True) as self.tape:
            watched: dict[Any, Any] = {}
            self.inputs = []
            for at, leaf in enumerate(leaves):
                # A parameter is one variable wherever it appears in the trees.
                name = leaf if getattr(leaf, "is_parameter", False) else at
                if name not in watched:
                    is_real = is_float(value := as_operand(leaf))
                    watched[name] = self.tape.watch(value) if is_real else leaf
                self.inputs.append(watched[name])
            parameters = {name: own for name, own in watched.items() if type(name) is not int}
            arguments = tree.rebuilt(self.structure, tuple(primals), self.inputs)
            with explaining_numpy_calls():
                result = self.tape.standing_in(parameters, function, *arguments)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError("With has_aux=True the function must return a pair: (value, aux).")
        self.result, aux = result if has_aux else (result, None)
        self.aux = tree.map_leaves(self.released, aux)

    def released(self, leaf: Any) -> Any:
        if not isinstance(leaf, LoDTensor):
            return leaf
        value = self.tape.unwrap(leaf)
        return snapshot(value) if self.is_deferred else value

    def gradients(self, outputs: list[LoDTensor], d_outputs: list[LoDTensor | None]) -> Any:
        tape = self.tape
        if tape.cut_by and all(tape.key_of(output) is None for output in outputs):
            raise TypeError(
                f"The result depends on its arguments only through {type(tape.cut_by).__name__}, "
                "whose whole-number results have no gradient."
            )
        # A parameter that appears twice is one variable, with one gradient.
        inputs = {key: x for x in self.inputs if (key := _key_of(tape, x)) is not None}
        variables = list(map(tape.unwrap, inputs.values()))
        found = tape.pull_back(outputs, d_outputs, list(inputs.values()))
        pairs = zip(found, variables, strict=True)
        whole = [zeros_like(x) if d_x is None else d_x for d_x, x in pairs]
        gradients = dict(zip(inputs, handed_over(whole, variables), strict=True))
        return tree.unflatten(
            self.structure, [gradients.get(_key_of(tape, x)) for x in self.inputs]
        )


def _key_of(tape: Tape, leaf: object) -> Any:
    return tape.key_of(leaf) if isinstance(leaf, LoDTensor) else None


def _require_differentiable(primal: Any, leaves: list[Any]) -> None:
    dtypes = [as_operand(leaf).dtype for leaf in leaves]
    others = [dtype for dtype in dtypes if dtype.kind != "f"]
    # A module may hold ids or masks beside its weights; their gradient is None.
    is_model = isinstance(primal, tree.Node) or callable(primal)
    if len(others) == len(dtypes) or (others and not is_model):
        found = f"holds {others[0]} values" if others else f"is {primal!r}"
        raise TypeError(
            f"Only floating-point tensors have gradients, but an argument {found}. "
            "Cast it, or leave it out with argnums."
        )


def vjp(function: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Run a function, and return its result and a pullback (and with `has_aux`, the aux).

    The pullback takes a tree like the result, with None for zero, and returns a tuple with a
    gradient for each primal.

    >>> y, pullback = vjp(lambda x: x * x, np.array([1.0, 2.0]))
    >>> pullback(np.ones(2))[0].data
    array([2., 4.])
    """
    run = _Differentiation(function, primals, has_aux, is_deferred=True)
    leaves, structure = tree.flatten(run.result)
    outputs = [as_tensor(leaf) for leaf in leaves]

    def pullback(d_result: Any) -> Any:
        given = tree.leaves_like(structure, d_result, "The pullback's argument")
        pairs = zip(given, outputs, strict=True)
        fitted = [None if d is None else _fitted(d, run.tape.unwrap(y)) for d, y in pairs]
        return run.gradients(outputs, fitted)

    result = tree.unflatten(structure, map(run.released, outputs))
    return (result, pullback, run.aux) if has_aux else (result, pullback)


def _fitted(given: Any, output: LoDTensor) -> LoDTensor:
    """A user's gradient of an output, checked, with that output's dtype and LoD."""
    d_output = as_tensor(given)
    if output.levels and not d_output.levels:
        d_output = lod_reset(d_output, output)
    if not shapes_agree(d_output.shape, output.shape):
        raise ValueError(
            f"The pullback got shape {d_output.shape} for a result of shape {output.shape}."
        )
    if d_output.trace is None:
        lods.require_same(d_output.lod, output.lod, "pullback")
    return snapshot(d_output.astype(output.dtype))


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Turn a function that returns a scalar into one that returns it and its gradient.

    The gradient mirrors the argument that `argnums` picks, or is a tuple if it picks several.
    With `has_aux`, the function returns (scalar, aux) and the result is ((scalar, aux), gradient).

    >>> loss, d_w = value_and_grad(lambda w, x: lt.sum(w * x))(np.ones(2), np.array([3.0, 4.0]))
    >>> float(loss), d_w.data
    (7.0, array([3., 4.]))
    """
    chosen = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        places = [at % len(args) for at in chosen if -len(args) <= at < len(args)]
        if len(set(places)) != len(chosen):
            raise ValueError(
                f"argnums={argnums} must pick different ones of {len(args)} positional arguments."
            )

        def of_primals(*primals: Any) -> Any:
            watched = dict(zip(places, primals, strict=True))
            return function(*[watched.get(at, arg) for at, arg in enumerate(args)], **kwargs)

        run = _Differentiation(of_primals, [args[at] for at in places], has_aux, is_deferred=False)
        loss = run.result
        if not (isinstance(loss, LoDTensor) and loss.shape == () and is_float(loss)):
            found = loss.spec if isinstance(loss, LoDTensor) else type(loss).__name__
            raise TypeError(
                f"A gradient needs a floating-point scalar tensor, but the function returned "
                f"{found}. Reduce it with lt.sum or lt.mean, or see has_aux and lt.vjp."
            )
        gradients = run.gradients([loss], [constant(1.0, loss.dtype)])
        value = (run.released(loss), run.aux) if has_aux else run.released(loss)
        return value, gradients[0] if isinstance(argnums, int) else gradients

    return differentiated


def grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `value_and_grad`, but return only the gradient, or with `has_aux` (gradient, aux)."""
    both = value_and_grad(function, argnums, has_aux)

    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return differentiated
