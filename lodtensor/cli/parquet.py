"""A Parquet file, or a folder of parts, as columns. It is read and written in pieces."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from lodtensor.cli.columns import Column, Piece, declared, leave_out, require_feeds
from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.arrow import from_arrow, to_arrow
from lodtensor.interop.extras import require
from lodtensor.interop.model import Model
from lodtensor.ops.recurrent.schedule import join

Table: TypeAlias = Any  # Arrow's
READ_BYTES = 2**20
GROUP_BYTES = 2**24  # of a row group that we write
SURVEYED_ROWS = 1024


def is_parquet(path: Path) -> bool:
    if path.is_dir():
        return True
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _natural(path: str) -> tuple[list[int | str], str]:
    """A key that puts part-2 before part-10."""
    return [int(s) if at % 2 else s for at, s in enumerate(re.split(r"(\d+)", path))], path


class Part:
    """One file, with its own types, since one of empty lists knows none for its values."""

    def __init__(self, fragment: Any) -> None:
        self.path, pa = Path(fragment.path), require("pyarrow", "arrow")
        with self.opened() as file:
            self.count, self.stored = file.metadata.num_rows, file.schema_arrow
        # Some columns are stored only in the folders' names, or in pandas' notes.
        datasets = require("pyarrow.dataset", "arrow")
        self.keys = datasets.get_partition_keys(fragment.partition_expression)
        self.ranges = {}
        for index in (self.stored.pandas_metadata or {}).get("index_columns", ()):
            if isinstance(index, dict) and index["name"] is not None:
                values = range(index["start"], index["stop"], index["step"])
                if len(values) == self.count:
                    self.ranges[str(index["name"])] = values
        self.empty = self.completed(pa.Table.from_batches([], self.stored), 0)

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        pa, parquet = require("pyarrow", "arrow"), require("pyarrow.parquet", "arrow")
        try:
            with parquet.ParquetFile(self.path, pre_buffer=False, buffer_size=READ_BYTES) as file:
                yield file
        except (OSError, pa.ArrowException) as error:
            raise ValueError(f"Cannot read {self.path} as Parquet: {error}") from error

    def completed(self, table: Table, first: int) -> Table:
        pa = require("pyarrow", "arrow")
        added = {name: pa.repeat(value, len(table)) for name, value in self.keys.items()}
        for name, values in self.ranges.items():
            added[name] = pa.array(values[first : first + len(table)], pa.int64())
        for name, column in added.items():
            table = table if name in table.column_names else table.append_column(name, column)
        return table

    def tables(self, size: int, names: list[str] | None = None) -> Iterator[Table]:
        first = 0
        with self.opened() as file:
            for batch in file.iter_batches(size, columns=names):
                yield self.completed(require("pyarrow", "arrow").table(batch), first)
                first += len(batch)


def _parts(path: Path) -> list[Part]:
    pa, datasets = require("pyarrow", "arrow"), require("pyarrow.dataset", "arrow")
    keys = "hive" if path.is_dir() else None
    try:
        found = datasets.dataset(path, format="parquet", partitioning=keys)
    except pa.ArrowInvalid as error:
        raise ValueError(f"Cannot read {path} as Parquet: {error}") from error
    parts = sorted(map(Part, found.get_fragments()), key=lambda part: _natural(str(part.path)))
    if not parts:
        raise ValueError(f"The folder {path} holds no Parquet files.")
    return [part for part in parts if part.count] or parts[:1]


def _require_numbers(kind: Any) -> None:
    types = require("pyarrow", "arrow").types
    while hasattr(kind, "value_type") or hasattr(kind, "storage_type"):
        kind = kind.storage_type if hasattr(kind, "storage_type") else kind.value_type
    if types.is_struct(kind):
        fields = [field.name for field in kind]
        raise TypeError(
            f"it holds structs with the fields {fields}, but a model takes numbers. Make a column "
            "of the field that it needs, or store each row as a list."
        )
    if "string" in str(kind):
        raise TypeError("it holds strings, but a model takes numbers. Turn them into lists of ids.")
    if types.is_decimal(kind):
        raise TypeError("it holds decimals, but a model takes floats or integers. Cast it first.")


class Source:
    is_table = True

    def __init__(self, path: Path, model: Model) -> None:
        self.model, self.parts = model, _parts(path)
        self.count, self.split = sum(part.count for part in self.parts), set(model.feeds)
        self.apart: dict[str, Column] = {}
        for part in self.parts:
            require_feeds(part.path, part.empty.column_names, model)
            for name in model.feeds:
                with _blaming(part, name):
                    _require_numbers(part.empty[name].type)
        self.levels = {name: self.levels_of(name) for name in model.feeds}
        others = [part.empty.drop_columns(list(model.feeds)) for part in self.parts]
        self.no_others = _stacked(others)

    def levels_of(self, name: str) -> int:
        """Lists of several lengths are sequences, also where the model declares a dense axis."""
        spec, lengths = declared(self.model, name), set()
        for part in () if spec.levels else self.parts:
            kind = part.empty[name].type
            if not hasattr(kind, "value_field") or hasattr(kind, "list_size"):
                continue
            for table in part.tables(SURVEYED_ROWS, [name]):
                lengths.update(table[name].combine_chunks().value_lengths().drop_null().tolist())
                if len(lengths) > 1:
                    return 1
        return spec.levels

    def piece(self, part: Part, table: Table) -> Piece:
        feeds = {}
        for name, levels in self.levels.items():
            with _blaming(part, name):
                x = from_arrow(table[name], levels)
                # Beside sequences, a dense feed may have more rows than an ONNX file declares.
                is_beside = not levels and any(self.levels.values())
                feeds[name] = x if is_beside else self.model.network.checked(name, x)
        others = _stacked([self.no_others, table.drop_columns(list(feeds))])
        return Piece(feeds, dict(zip(others.column_names, others.columns, strict=True)))

    def pieces(self, size: int) -> Iterator[Piece]:
        for part in self.parts:
            for table in part.tables(size) if part.count else [part.empty]:
                yield self.piece(part, table)

    def whole(self) -> Piece:
        feeds, others = zip(*self.pieces(max(self.count, 1)), strict=True)
        pa = require("pyarrow", "arrow")
        columns = {name: [c for each in others for c in each[name].chunks] for name in others[0]}
        return Piece(
            {name: _joined(name, [each[name] for each in feeds]) for name in feeds[0]},
            {name: pa.chunked_array(own, others[0][name].type) for name, own in columns.items()},
        )


@contextlib.contextmanager
def _blaming(part: Part, name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        cause = str(error).removeprefix("from_arrow: ")
        raise ValueError(f"In the column {name!r} of {part.path}: {cause}") from error


def _stacked(tables: list[Table]) -> Table:
    return require("pyarrow", "arrow").concat_tables(tables, promote_options="permissive")


def _joined(name: str, pieces: Sequence[LoDTensor]) -> LoDTensor:
    no_rows = max(pieces, key=lambda x: len(x.data)).data[:0]
    pieces = [x if len(x.data) else LoDTensor(no_rows, x.lod) for x in pieces]
    if len(shapes := {x.row_shape for x in pieces}) > 1:
        raise ValueError(f"The rows of the column {name!r} need one shape, but have {shapes}.")
    return join(pieces) if len(pieces) > 1 else pieces[0]


def _in_arrow(column: Column) -> Column:
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
        column = LoDTensor(column)
    if isinstance(column, np.ndarray):
        return require("pyarrow", "arrow").array(column.tolist())
    return to_arrow(column) if isinstance(column, LoDTensor) else column


def _groups(pieces: Iterable[Piece], apart: dict[str, Column]) -> Iterator[Table]:
    """Row groups of a useful size, however small the pieces are."""
    tables, size = [], 0
    for outputs, others in pieces:
        count, columns = len(next(iter(outputs.values()))), {}
        for name, column in (others | apart | outputs).items():
            if getattr(column, "ndim", 1) and len(column) == count and name not in apart:
                columns[name] = _in_arrow(column)
            else:
                leave_out(name, "Parquet needs an entry for each row.")
        apart = {}
        tables.append(require("pyarrow", "arrow").table(columns))
        if (size := size + tables[-1].nbytes) >= GROUP_BYTES:
            yield _stacked(tables)
            tables, size = [], 0
    if tables:
        yield _stacked(tables)


def write(file: BinaryIO, pieces: Iterable[Piece], apart: dict[str, Column]) -> None:
    groups = _groups(pieces, apart)
    group = next(groups)
    with require("pyarrow.parquet", "arrow").ParquetWriter(file, group.schema) as writer:
        while group is not None:
            writer.write_table(group.cast(writer.schema))
            group = next(groups, None)
