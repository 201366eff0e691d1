"""Handing an export's named inputs to a function that may know them by other names."""

import inspect
from collections.abc import Callable, Mapping
from inspect import Parameter

from lodtensor.core.tensor import LoDTensor

POSITIONAL = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
ADVICE = "Name each example after its parameter, or wrap the function in a lambda that does."


def call_by_names(function: Callable[..., object], feeds: Mapping[str, LoDTensor]) -> object:
    """Each feed goes by name or else by position, but never to a place that belies its name."""
    signature = inspect.signature(function)
    kinds = {name: each.kind for name, each in signature.parameters.items()}
    try:
        signature.bind(**feeds)
    except TypeError:
        places = [name for name, kind in kinds.items() if kind in POSITIONAL]
        named = {name: x for name, x in feeds.items() if kinds.get(name) == Parameter.KEYWORD_ONLY}
        order = [name for name in feeds if name not in named]
        if set(order) == set(places[: len(order)]):
            order = places[: len(order)]
    else:
        forwards = {Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD} <= set(kinds.values())
        return _call_unseen(function, feeds) if forwards else function(**feeds)
    if any(name in places and places.index(name) != at for at, name in enumerate(order)):
        raise TypeError(
            f"export: the examples {order} do not match the parameters {places}. {ADVICE}"
        )
    return function(*[feeds[name] for name in order], **named)


def _call_unseen(function: Callable[..., object], feeds: Mapping[str, LoDTensor]) -> object:
    """Behind *args and **kwargs, only Python's own complaint tells that a name is unknown."""
    leading: list[LoDTensor] = []
    named = dict(feeds)
    for name in feeds:
        try:
            return function(*leading, **named)
        except (IndexError, TypeError) as error:
            is_unknown = f"unexpected keyword argument {name!r}" in str(error)
            takes_no_names = isinstance(error, IndexError) or "required positional" in str(error)
            if not (is_unknown or (takes_no_names and len(feeds) == 1)):
                error.add_note(f"export passed {list(named)} by name. {ADVICE}")
                raise
        leading.append(named.pop(name))
    return function(*leading)
