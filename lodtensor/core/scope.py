"""Named variables, in scopes that see their ancestors'."""

from __future__ import annotations

from collections.abc import Mapping

from lodtensor.core.forms import Tree


class Scope:
    """A set of variables. Reading falls through to the parent; writing never does.

    >>> parent = Scope({"w": 1})
    >>> child = parent.new_scope()
    >>> child["x"] = 2
    >>> child["w"], "x" in parent
    (1, False)
    """

    def __init__(
        self, variables: Mapping[str, Tree] | None = None, parent: Scope | None = None
    ) -> None:
        self.variables = dict(variables or {})
        self.parent = parent

    def new_scope(self) -> Scope:
        """A child of this scope."""
        return Scope(parent=self)

    def find_scope(self, name: str) -> Scope | None:
        """The nearest scope that holds a variable, from this one upwards."""
        scope: Scope | None = self
        while scope is not None and name not in scope.variables:
            scope = scope.parent
        return scope

    def __getitem__(self, name: str) -> Tree:
        scope = self.find_scope(name)
        if scope is None:
            raise KeyError(
                f"No variable {name!r} in this scope or its parents. "
                f"This one has {sorted(self.variables)}."
            )
        return scope.variables[name]

    def __setitem__(self, name: str, value: Tree) -> None:
        self.variables[name] = value

    def __delitem__(self, name: str) -> None:
        del self.variables[name]

    def __contains__(self, name: str) -> bool:
        return self.find_scope(name) is not None

    def __repr__(self) -> str:
        parent = f", parent={self.parent}" if self.parent else ""
        return f"Scope({sorted(self.variables)}{parent})"


class StepScopes(list[Scope]):
    """The scope of each step of a recurrence, in the order they ran."""
