"""An .npz file as columns: an array `name` for each, and if it is ragged `name.lod0`..."""

import itertools
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from lodtensor.cli.columns import Column, Piece, declared, leave_out, require_feeds
from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.arrow import from_arrow
from lodtensor.interop.model import Model
from lodtensor.jit.arrays import Array
from lodtensor.ops.recurrent.schedule import join


def _layout(name: str) -> str:
    return (
        f"Store x = LoDTensor.from_sequences(...) or from_padded(...) as two arrays: x.data under "
        f"{name!r}, and x.lod[0] under '{name}.lod0'."
    )


class Source:
    """The format has no way to read a part of an array, so all of the file is in memory."""

    def __init__(self, path: Path, model: Model) -> None:
        if not zipfile.is_zipfile(path):
            raise ValueError(f"{path} is truncated, or is neither an .npz file nor Parquet.")
        try:
            with np.load(path) as file:
                require_feeds(path, file.files, model)
                self.feeds = {name: _feed(file, name, model, path) for name in model.feeds}
                others = _others(file, model)
        except (zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"{path} is damaged: {error}") from error
        ragged = [len(x) for x in self.feeds.values() if x.levels]
        self.count = [*ragged, *(len(x) for x in self.feeds.values() if x.ndim), 1][0]
        self.is_table = bool(ragged)
        self.split = {name for name, x in self.feeds.items() if x.shape[:1] == (self.count,)}
        self.others = {name: x for name, x in others.items() if x.shape[:1] == (self.count,)}
        self.apart = {name: x for name, x in others.items() if name not in self.others}

    def pieces(self, size: int) -> Iterator[Piece]:
        for at in range(0, max(self.count, 1), size):
            cut = {name: self.feeds[name][at : at + size] for name in self.split}
            others = {name: x[at : at + size] for name, x in self.others.items()}
            yield Piece(self.feeds | cut, others)

    def whole(self) -> Piece:
        return Piece(self.feeds, self.others)


def _lod(file: Mapping[str, Array], name: str) -> list[Array]:
    keys = (f"{name}.lod{depth}" for depth in itertools.count())
    return [file[key] for key in itertools.takewhile(file.__contains__, keys)]


def _array(file: Mapping[str, Array], name: str) -> Array:
    try:
        return np.asarray(file[name])
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise ValueError(
            f"it holds Python objects, which are not safe to read. {_layout(name)}"
        ) from None


def _feed(file: Mapping[str, Array], name: str, model: Model, path: Path) -> LoDTensor:
    try:
        data, lod = _array(file, name), _lod(file, name)
        if data.dtype.kind in "SU":
            raise ValueError("it holds strings, but a model takes numbers. Turn them into ids.")
        if not lod and declared(model, name).levels:
            raise ValueError(
                f"it is dense or padded, with shape {data.shape}, but the model takes ragged "
                f"sequences. {_layout(name)}"
            )
        return LoDTensor(data, lod)
    except (TypeError, ValueError) as error:
        raise ValueError(f"In the array {name!r} of {path}: {error}") from error


def _others(file: Mapping[str, Array], model: Model) -> dict[str, Column]:
    others: dict[str, Column] = {}
    for name in file:
        if name not in model.feeds and not re.search(r"\.lod\d+$", name):
            try:
                data, lod = _array(file, name), _lod(file, name)
                others[name] = LoDTensor(data, lod) if lod else data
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


def _joined(parts: list[Column]) -> LoDTensor | Array:
    own = [x if isinstance(x, LoDTensor | np.ndarray) else _from_parquet(x) for x in parts]
    if len(own) == 1:
        return own[0]
    return join(own) if isinstance(own[0], LoDTensor) else np.concatenate(own)  # type: ignore[arg-type]


def write(file: BinaryIO, pieces: Iterable[Piece], apart: dict[str, Column]) -> None:
    outputs, others = zip(*pieces, strict=True)
    columns = {}
    for name in others[0]:
        try:
            columns[name] = _joined([each[name] for each in others])
        except (TypeError, ValueError):
            leave_out(name, "an .npz file cannot hold its nulls or its type. Write Parquet.")
    columns |= apart | {name: _joined([each[name] for each in outputs]) for name in outputs[0]}
    with zipfile.ZipFile(file, "w") as archive:  # np.savez reserves some names for itself
        for name, y in columns.items():
            data, lod = (y.data, y.lod) if isinstance(y, LoDTensor) else (y, ())
            levels = {f"{name}.lod{depth}": offsets for depth, offsets in enumerate(lod)}
            for key, array in ({name: data} | levels).items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
