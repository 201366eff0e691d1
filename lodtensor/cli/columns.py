"""What the formats of `lodtensor run` have in common."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

from lodtensor.interop.model import Model

Column: TypeAlias = Any  # as its file gave it: a tensor, a NumPy array or an Arrow column


def require_feeds(path: Path, found: Sequence[str], model: Model) -> None:
    if missing := [name for name in model.feeds if name not in found]:
        raise ValueError(f"The model needs the feeds {missing}, but {path} holds only {found}.")


def leave_out(name: str, reason: object) -> None:
    print(f"lodtensor: the input's {name!r} is not copied: {reason}", file=sys.stderr)
