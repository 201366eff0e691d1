"""`grad`, `value_and_grad` and `vjp`, over trees of tensors."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence

from lodtensor.core import hidden, tree
from lodtensor.core import lod as lods
from lodtensor.core.advice import explaining_numpy_calls
from lodtensor.core.forms import Node, Tree
from lodtensor.core.gradients import handed_over
from lodtensor.core.operands import as_operand
from lodtensor.core.shapes import shapes_agree
from lodtensor.core.tape import Tape, Watched, snapshot
from lodtensor.core.tensor import LoDTensor, TensorLike, as_tensor, is_float
from lodtensor.core.tree import Leaf
from lodtensor.ops.levels import lod_reset
from lodtensor.ops.values import constant, zeros_like

Function = Callable[..., Tree]

_key_of = operator.attrgetter("key")


class _Differentiation:
    """One run of a function on a tape. It takes the gradients of the arguments at `places`."""

    def __init__(
        self,
        function: Function,
        arguments: Sequence[Tree],
        places: Iterable[int],
        has_aux: bool,
        is_deferred: bool,
    ) -> None:
        self.is_deferred = is_deferred  # whether the caller gets results before the gradient
        self.tape = tape = Tape(snapshots=True)
        self.variables: list[Watched] = []
        # A parameter is one variable wherever it appears in the trees.
        self.parameters: dict[LoDTensor, LoDTensor] = {}
        self.primals: list[tuple[tree.Structure, list[int | None]]] = []  # with their keys
        given = list(arguments)
        known: list[Leaf] = []
        with tape, explaining_numpy_calls():
            for at in places:
                leaves, structure = tree.flatten(given[at], (float,))
                own = list(map(self.watched, leaves))
                if None in (keys := list(map(tape.key_of, own))) or not keys:
                    _require_differentiable(given[at], own, keys.count(None))
                self.primals.append((structure, keys))
                given[at] = tree.rebuilt(structure, given[at], own)
                known += leaves
            for structure, _ in self.primals:
                hidden.require_none(structure, known, "grad")
            self.result = tape.standing_in(self.parameters, function, *given)
        if has_aux:
            if not (isinstance(self.result, tuple | list) and len(self.result) == 2):
                raise TypeError("With has_aux=True the function must return a pair: (value, aux).")
            self.result, self.aux = self.result[0], tree.map_leaves(self.released, self.result[1])

    def watched(self, leaf: Leaf) -> Leaf:
        if (value := as_operand(leaf)) in self.parameters:
            return self.parameters[value]
        if value.dtype.kind != "f":
            return leaf
        self.variables.append(own := self.tape.watch(value))
        if value.is_parameter:
            self.parameters[value] = own
        return own

    def released(self, leaf: Leaf) -> Leaf:
        if not isinstance(leaf, LoDTensor):
            return leaf
        value = self.tape.unwrap(leaf)
        return snapshot(value) if self.is_deferred else value

    def gradients(
        self, outputs: list[LoDTensor], d_outputs: list[LoDTensor | None]
    ) -> tuple[Tree, ...]:
        tape = self.tape
        if tape.cut_by and all(tape.key_of(output) is None for output in outputs):
            raise TypeError(
                f"The result depends on its arguments only through {type(tape.cut_by).__name__}, "
                "whose whole-number results have no gradient."
            )
        values: list[LoDTensor] = []
        whole: list[LoDTensor] = []
        found = tape.pull_back(outputs, d_outputs, self.variables, is_last=not self.is_deferred)
        for x, d_x in zip(self.variables, found, strict=True):
            values.append(x.value)
            whole.append(zeros_like(x.value) if d_x is None else d_x)
        by_key = dict(zip(map(_key_of, self.variables), handed_over(whole, values), strict=True))
        return tuple([tree.unflatten(part, map(by_key.get, keys)) for part, keys in self.primals])


def _require_differentiable(primal: Tree, leaves: list[Leaf], others: int) -> None:
    """A module may hold `others`, such as ids or masks, beside its weights. They get None."""
    if others == len(leaves) or not (isinstance(primal, Node) or callable(primal)):
        dtypes = (x.dtype for x in map(as_operand, leaves) if not is_float(x))
        found = f"holds {next(dtypes)} values" if others else f"is {primal!r}"
        raise TypeError(
            f"Only floating-point tensors have gradients, but an argument {found}. "
            "Cast it, or leave it out with argnums."
        )


def vjp(function: Function, *primals: Tree, has_aux: bool = False) -> tuple[Tree, ...]:
    """Run a function, and return its result and a pullback (and with `has_aux`, the aux).

    The pullback takes a tree like the result, with None for zero, and returns a tuple with a
    gradient for each primal.

    >>> y, pullback = vjp(lambda x: x * x, np.array([1.0, 2.0]))
    >>> pullback(np.ones(2))[0].data
    array([2., 4.])
    """
    run = _Differentiation(function, primals, range(len(primals)), has_aux, is_deferred=True)
    leaves, structure = tree.flatten(run.result)
    outputs = [as_tensor(leaf) for leaf in leaves]

    def pullback(d_result: Tree) -> Tree:
        given = tree.leaves_like(structure, d_result, "The pullback's argument")
        pairs = zip(given, outputs, strict=True)
        fitted = [None if d is None else _fitted(d, run.tape.unwrap(y)) for d, y in pairs]
        return run.gradients(outputs, fitted)

    result = tree.unflatten(structure, map(run.released, outputs))
    return (result, pullback, run.aux) if has_aux else (result, pullback)


def _fitted(given: TensorLike, output: LoDTensor) -> LoDTensor:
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
    function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Tree, Tree]]:
    """Turn a function that returns a scalar into one that returns it and its gradient.

    The gradient mirrors the argument that `argnums` picks, or is a tuple if it picks several.
    With `has_aux`, the function returns (scalar, aux) and the result is ((scalar, aux), gradient).

    >>> loss, d_w = value_and_grad(lambda w, x: lt.sum(w * x))(np.ones(2), np.array([3.0, 4.0]))
    >>> float(loss), d_w.data
    (7.0, array([3., 4.]))
    """
    chosen = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(function, updated=())
    def differentiated(*args: Tree, **kwargs: Tree) -> tuple[Tree, Tree]:
        places = [at % len(args) for at in chosen if -len(args) <= at < len(args)]
        if len(set(places)) != len(chosen):
            raise ValueError(
                f"argnums={argnums} must pick different ones of {len(args)} positional arguments."
            )

        own = functools.partial(function, **kwargs) if kwargs else function
        run = _Differentiation(own, args, places, has_aux, is_deferred=False)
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


def grad(function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """Like `value_and_grad`, but return only the gradient, or with `has_aux` (gradient, aux)."""
    both = value_and_grad(function, argnums, has_aux)

    @functools.wraps(function, updated=())
    def differentiated(*args: Tree, **kwargs: Tree) -> Tree:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return differentiated
