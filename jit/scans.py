"""Running the body of a scan along sequences, in a plan."""

from collections.abc import Sequence
from typing import cast

from lodtensor.jit import arrays, sizes
from lodtensor.jit.arrays import Array
from lodtensor.jit.plan import Body, Place, Scan, View, Walk
from lodtensor.jit.planned import Planned
from lodtensor.jit.planner import Planner
from lodtensor.jit.sizes import Dim


def longest(lengths: Array) -> Dim:
    """The largest of some counts, or 0."""
    if planner := arrays.planner_of(lengths):
        return planner.greatest(planner.array(lengths))
    return int(lengths[lengths.argmax()]) if len(lengths) else 0


def run(
    body: Body,
    walk: Walk,
    reverse: bool,
    like: Array,
    given: Sequence[Array],
    sources: Sequence[Array],
) -> list[Array]:
    """The body's results, in the plan of `like`. `given` are its other operands, as matrices."""
    rows = walk.batch * walk.steps if walk.offsets is None else walk.offsets.item(-1)
    results = []
    for shape, buffer in body.results:
        if buffer.place is Place.SOURCE:
            count = sources[buffer.source].item(-1)
        else:
            count = rows if buffer.place is Place.ROW else walk.batch
        make = arrays.zeros if buffer.is_rewritten else arrays.empty
        results.append(make(like, (count, *shape), buffer.dtype))
    operands = [
        *(each.reshape(each.shape[0], sizes.product(each.shape[1:])) for each in results),
        *given,
    ]
    planner = cast(Planned, like).planner
    matrices = matrices_of(planner, body, operands)
    cuts = [(each.where, planner.longest(each)) for each in map(planner.array, sources)]
    offsets = None if walk.offsets is None else planner.array(walk.offsets).where
    planner.emit(
        Scan(body, matrices, walk.batch, walk.steps, rows, offsets, cuts, walk.time_major, reverse)
    )
    return results


def matrices_of(planner: Planner, body: Body, operands: Sequence[Array]) -> list[View]:
    parted, planned = body.parted, enumerate(map(planner.array, operands))
    return [(x.contiguous() if at in parted else planner.with_rows(x)).where for at, x in planned]
