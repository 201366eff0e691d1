"""Which files an untrusted model may name for its weights."""

import os
from pathlib import Path


def permitted(model: Path, location: str) -> Path | None:
    """Where a location beside the model's file really is, or None if that is out of bounds."""
    folder, named = model.parent.resolve(), Path(location)
    path = Path(os.path.realpath(folder / named))
    if path.is_relative_to(folder):
        return path
    if named.anchor or ".." in named.parts or not model.is_symlink():
        return None
    # A download cache links the model and its weights alike to one store, which may have shards.
    home = model.resolve().parent
    is_shard = home.parent.name == "blobs" and path.parent.parent == home.parent
    return path if path.parent == home or is_shard else None
