"""A Parquet file, or a folder of parts, as columns."""

import re
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from lodtensor.cli.columns import Column, leave_out, require_feeds
from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.arrow import from_arrow, to_arrow
from lodtensor.interop.extras import require
from lodtensor.interop.model import Model
from lodtensor.ops.recurrent.schedule import join


def is_parquet(path: Path) -> bool:
    if path.is_dir():
        return True
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _natural(path: str) -> tuple[list[int | str], str]:
    """A key that puts part-2 before part-10."""
    return [int(s) if at % 2 else s for at, s in enumerate(re.split(r"(\d+)", path))], path


def _parts(path: Path) -> dict[Path, Any]:
    """Each part's table with its own types, since one of empty lists knows none for its values."""
    pa, datasets = require("pyarrow", "arrow"), require("pyarrow.dataset", "arrow")
    found = datasets.dataset(path, format="parquet", partitioning="hive" if path.is_dir() else None)
    tables = {}
    for part in sorted(found.get_fragments(), key=lambda part: _natural(part.path)):
        table = part.to_table()
        # Some columns are stored only in the folders' names, or in pandas' notes.
        for name, value in datasets.get_partition_keys(part.partition_expression).items():
            if name not in table.column_names:
                table = table.append_column(name, pa.repeat(value, len(table)))
        for index in (table.schema.pandas_metadata or {}).get("index_columns", ()):
            if isinstance(index, dict) and index["name"] not in (None, *table.column_names):
                values = np.arange(index["start"], index["stop"], index["step"])
                if len(values) == len(table):
                    table = table.append_column(str(index["name"]), pa.array(values))
        tables[Path(part.path)] = table
    if not tables:
        raise ValueError(f"The folder {path} holds no Parquet files.")
    return {part: table for part, table in tables.items() if len(table)} or tables


def _feed(parts: dict[Path, Any], name: str, model: Model) -> LoDTensor:
    levels, pieces = model.network.feed_spec(name).levels, []
    for path, table in parts.items():
        try:
            pieces.append(model.network.checked(name, from_arrow(table[name], levels)))
        except (TypeError, ValueError) as error:
            raise ValueError(f"In the column {name!r} of {path}: {error}") from error
    no_rows = max(pieces, key=lambda x: len(x.data)).data[:0]
    pieces = [x if len(x.data) else LoDTensor(no_rows, x.lod) for x in pieces]
    if len(shapes := {x.row_shape for x in pieces}) > 1:
        raise ValueError(f"The rows of the column {name!r} need one shape, but have {shapes}.")
    return join(pieces) if len(pieces) > 1 else pieces[0]


def read(path: Path, model: Model) -> tuple[dict[str, LoDTensor], dict[str, Column]]:
    """The feeds, and the other columns."""
    pa, parts = require("pyarrow", "arrow"), _parts(path)
    for part, table in parts.items():
        require_feeds(part, table.column_names, model)
    feeds = {name: _feed(parts, name, model) for name in model.feeds}
    tables = [table.drop_columns(list(feeds)) for table in parts.values()]
    others = pa.concat_tables(tables, promote_options="permissive")
    return feeds, dict(zip(others.column_names, others.columns, strict=True))


def write(file: BinaryIO, kept: dict[str, Column], outputs: dict[str, LoDTensor]) -> None:
    pa, columns = require("pyarrow", "arrow"), {}
    count = len(next(iter(outputs.values())))
    for name, column in (kept | outputs).items():
        if isinstance(column, np.ndarray) and column.ndim and column.dtype.kind in "biuf":
            column = LoDTensor(column)
        elif isinstance(column, np.ndarray):
            column = pa.array(column.tolist()) if column.ndim else None
        if name in kept and (column is None or len(column) != count):
            leave_out(name, f"Parquet needs an entry for each of the {count} rows.")
        else:
            columns[name] = to_arrow(column) if isinstance(column, LoDTensor) else column
    require("pyarrow.parquet", "arrow").write_table(pa.table(columns), file)
