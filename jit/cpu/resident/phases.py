"""A body as the nests that one sequence runs: before its steps, in each, and after them."""

from collections.abc import Iterator
from typing import NamedTuple

from lodtensor.jit import sizes, views
from lodtensor.jit.plan import Body, Buffer, Load, Mover, Nest, Place, Stage, Store, View


class Phases(NamedTuple):
    """No view has the axis of the live sequences. `carry` ends a step, and hands on its states."""

    boot: list[Nest]
    step: list[Nest]
    carry: list[Nest]
    final: list[Nest]

    def nests(self) -> Iterator[Nest]:
        return (nest for phase in self for nest in phase)

    def moved(self, move: Mover) -> "Phases":
        return Phases(*([nest.moved(move) for nest in phase] for phase in self))


def is_resident(body: Body) -> bool:
    """Whether the time loop, which gathers rows for products, would only be in the way."""
    has_product = body.ahead or not all(isinstance(each, Stage) for each in body.step)
    return bool(body.carries) and not (has_product or body.lengths)


def with_axes(nest: Nest, axes: list[int]) -> Nest:
    """The nest at index 0 of all other axes."""
    statements = nest.moved(lambda view: views.with_axes(view, axes)).statements
    reduced = tuple(at for at, axis in enumerate(axes) if axis in nest.reduced)
    return Nest(tuple(nest.shape[axis] for axis in axes), statements, reduced)


def _copy(source: Buffer, target: Buffer, shape: tuple[int, ...]) -> Nest:
    shape = tuple(size for size in shape if size != 1)
    origin = views.dense(source, shape)
    if source.is_virtual:
        origin = views.broadcast(views.dense(source, ()), shape)
    return Nest(shape, [Load(origin), Store(views.dense(target, shape), 0)])


def phases_of(body: Body) -> Phases:
    nests = [nest for stage in body.step if isinstance(stage, Stage) for nest in stage.nests]
    phases = Phases(
        [], [with_axes(nest, list(range(1, len(nest.shape)))) for nest in nests], [], []
    )
    for before, after, boot, final in body.carries:
        shape, result = body.results[final]
        phases.boot.append(
            _copy(Buffer(before.dtype, before.size, Place.SEQUENCE, boot), before, shape)
        )
        phases.carry.append(_copy(after, before, shape))
        phases.final.append(_copy(before, result, shape))
    totals: dict[Buffer, Buffer] = {}
    for shape, result in body.results:
        if result.place is Place.SEQUENCE and result.is_rewritten:
            totals[result] = total = Buffer(result.dtype, sizes.product(shape), Place.PREVIOUS)
            phases.boot.append(_copy(Buffer(result.dtype, 1, number=0), total, shape))
            phases.final.append(_copy(total, result, shape))

    def move(view: View) -> View:
        return view._replace(buffer=totals.get(view.buffer, view.buffer))

    return phases._replace(step=[nest.moved(move) for nest in phases.step])
