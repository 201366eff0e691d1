"""Where in its scratch a strip keeps each value. A state is updated in place wherever it can be."""

from collections.abc import Iterable

from lodtensor.jit.arena import whole_lines
from lodtensor.jit.cpu.resident.phases import Phases
from lodtensor.jit.plan import Buffer, Fold, Load, Nest, Place, Store, View, views_of

OWN = Place.SLOT, Place.PREVIOUS, Place.NEXT


def bytes_of(nests: Iterable[Nest]) -> dict[Buffer, int]:
    """As much of each buffer as its views reach."""
    found: dict[Buffer, int] = {}
    for view in (view for nest in nests for view in views_of(nest)):
        steps = zip(view.shape, view.strides, strict=True)
        end = view.offset + 1 + sum(max((size - 1) * step, 0) for size, step in steps)
        found[view.buffer] = max(
            found.get(view.buffer, 0), int(whole_lines(end * view.dtype.itemsize))
        )
    return found


def _overwrites(nest: Nest, old: Buffer, new: View) -> bool:
    """Whether the nest has read each element of a buffer by the time that it stores another's."""
    uses = [
        s
        for s in nest.statements
        if isinstance(s, Load | Store | Fold) and s.view.buffer in (old, new.buffer)
    ]
    *loads, store = uses
    is_plain = isinstance(store, Store) and store.view == new and not store.combine
    return is_plain and all(each == Load(new._replace(buffer=old)) for each in loads)


def _shared_homes(phases: Phases, sizes: dict[Buffer, int]) -> dict[Buffer, Buffer]:
    """For each buffer, the first one that had its memory."""
    previous = {nest.reads[0].buffer: nest.writes[0].buffer for nest in phases.carry}
    last = {view.buffer: at for at, nest in enumerate(phases.step) for view in views_of(nest)}
    last |= dict.fromkeys(previous, len(phases.step))
    homes = {nest.writes[0].buffer: nest.writes[0].buffer for nest in phases.boot}
    tenants = {home: home for home in previous.values()}
    for at, nest in enumerate(phases.step):
        for view in nest.writes:
            if (buffer := view.buffer) in homes or buffer.place not in OWN:
                continue
            homes[buffer] = buffer
            for home, tenant in tenants.items():
                is_own = previous.get(buffer, home) is home
                fits = is_own and home.dtype == buffer.dtype and sizes[home] == sizes[buffer]
                if fits and last.get(tenant, -1) == at and _overwrites(nest, tenant, view):
                    homes[buffer] = home
                    break
                # A state's memory is not lent out, as it could be in use when the next state comes.
                if fits and last.get(tenant, -1) < at and (buffer in previous or home.is_temporary):
                    homes[buffer] = home
            tenants[homes[buffer]] = buffer
    return homes


def lay_out(phases: Phases) -> tuple[dict[Buffer, int], int, int]:
    """The offset of each buffer in bytes, and where the states end, which come first, and all."""
    sizes = bytes_of(phases.nests())
    homes, offsets, end = _shared_homes(phases, sizes), {}, 0
    for home in dict.fromkeys(homes.values()):
        offsets[home], end = end, end + sizes[home]
    states = sum(sizes[nest.writes[0].buffer] for nest in phases.boot)
    return {buffer: offsets[home] for buffer, home in homes.items()}, states, end
