"""An .npz file as columns: an array `name` for each, and if it is ragged `name.lod0`..."""

import itertools
import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from lodtensor.cli.columns import Column, leave_out, require_feeds
from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.arrow import from_arrow
from lodtensor.interop.model import Model
from lodtensor.jit.arrays import Array


def read(path: Path, model: Model) -> tuple[dict[str, LoDTensor], dict[str, Column]]:
    """The feeds, and the other columns."""
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is truncated, or is neither an .npz file nor Parquet.")
    try:
        with np.load(path) as file:
            require_feeds(path, file.files, model)
            feeds = {name: LoDTensor(file[name], _lod(file, name)) for name in model.feeds}
            return feeds, _others(file, model)
    except (zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def _lod(file: Mapping[str, Array], name: str) -> list[Array]:
    keys = (f"{name}.lod{depth}" for depth in itertools.count())
    return [file[key] for key in itertools.takewhile(file.__contains__, keys)]


def _others(file: Mapping[str, Array], model: Model) -> dict[str, Column]:
    others: dict[str, Column] = {}
    for name in file:
        if name not in model.feeds and not re.search(r"\.lod\d+$", name):
            try:
                lod = _lod(file, name)
                others[name] = LoDTensor(file[name], lod) if lod else np.asarray(file[name])
            except (TypeError, ValueError) as error:
                leave_out(name, error)
    return others


def _from_parquet(column: Column) -> LoDTensor | Array:
    try:
        return from_arrow(column)
    except TypeError:
        values = np.asarray(column)
        if values.dtype.hasobject and not all(isinstance(each, str) for each in values):
            raise
        return values.astype(str) if values.dtype.hasobject else values


def write(file: BinaryIO, kept: dict[str, Column], outputs: dict[str, LoDTensor]) -> None:
    with zipfile.ZipFile(file, "w") as archive:  # np.savez reserves some names for itself
        for name, column in (kept | outputs).items():
            try:
                y = column if isinstance(column, LoDTensor | np.ndarray) else _from_parquet(column)
            except (TypeError, ValueError):
                leave_out(name, "an .npz file cannot hold its nulls or its type. Write Parquet.")
                continue
            data, lod = (y.data, y.lod) if isinstance(y, LoDTensor) else (y, ())
            levels = {f"{name}.lod{depth}": offsets for depth, offsets in enumerate(lod)}
            for key, array in ({name: data} | levels).items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
