"""`lodtensor run`: a model over a file of inputs, a batch at a time."""

import itertools
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

import lodtensor as lt
from lodtensor.cli.batching import is_per_sequence
from lodtensor.cli.progress import progress
from lodtensor.interop.arrow import from_arrow, to_arrow
from lodtensor.interop.extras import require
from lodtensor.interop.files.container import replacing
from lodtensor.interop.model import Model
from lodtensor.ops.recurrent.schedule import join


def is_parquet(path: Path) -> bool:
    if path.suffix.lower() not in (".npz", ".parquet"):
        raise ValueError(f"{path} must end in .npz or .parquet.")
    return path.suffix.lower() == ".parquet"


def require_feeds(path: Path, found: list[str], model: Model) -> None:
    if missing := [name for name in model.feeds if name not in found]:
        raise ValueError(f"The model needs the feeds {missing}, but {path} holds only {found}.")


def read(path: Path, model: Model) -> dict[str, lt.LoDTensor]:
    """Parquet has a column for each feed. An .npz has `name`, and if ragged `name.lod0`..."""
    if not path.exists():
        raise FileNotFoundError(f"The input {path} does not exist.")
    if is_parquet(path):
        data = require("pyarrow.parquet", "arrow").ParquetDataset(path)
        require_feeds(path, data.schema.names, model)
        table = data.read(list(model.feeds))
        return {name: _column(table, name, model) for name in model.feeds}
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is truncated, or is not an .npz file.")
    try:
        with np.load(path) as file:
            require_feeds(path, file.files, model)
            return {name: lt.LoDTensor(file[name], _lod(file, name)) for name in model.feeds}
    except (zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def _column(table: Any, name: str, model: Model) -> lt.LoDTensor:
    try:
        return from_arrow(table[name], model.network.feed_spec(name).levels)
    except (TypeError, ValueError) as error:
        raise ValueError(f"In the column {name!r}: {error}") from error


def _lod(file: Any, name: str) -> list[Any]:
    keys = (f"{name}.lod{depth}" for depth in itertools.count())
    return [file[key] for key in itertools.takewhile(file.files.__contains__, keys)]


def write(path: Path, outputs: dict[str, lt.LoDTensor]) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        if is_parquet(path):
            table = require("pyarrow", "arrow").table({n: to_arrow(y) for n, y in outputs.items()})
            require("pyarrow.parquet", "arrow").write_table(table, file)
            return
        with zipfile.ZipFile(file, "w") as archive:  # np.savez reserves some names for itself
            for name, y in outputs.items():
                levels = {f"{name}.lod{depth}": offsets for depth, offsets in enumerate(y.lod)}
                for key, array in ({name: y.data} | levels).items():
                    with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)


def run(model_path: Path, source: Path, target: Path, fetch: list[str] | None, size: int) -> None:
    is_parquet(target)
    if target.resolve() in (source.resolve(), model_path.resolve()):
        raise ValueError(f"The output {target} would replace an input.")
    model = lt.load_model(model_path)
    feeds = read(source, model)
    feeds = {name: model.network.checked(name, x) for name, x in feeds.items()}
    counted = [x for x in feeds.values() if x.levels or is_parquet(source)]
    count, pieces = len(counted[0]) if counted else None, [feeds]
    if count and is_per_sequence(model, feeds, fetch):
        starts = range(0, count, size)
        pieces = [{name: x[at : at + size] for name, x in feeds.items()} for at in starts]
    batches = [model.run(each, fetch) for each in progress(pieces, "scoring")]
    joined = [join(parts) if len(parts) > 1 else parts[0] for parts in zip(*batches, strict=True)]
    outputs = dict(zip(fetch or model.fetches, joined, strict=True))
    for name, y in outputs.items() if is_parquet(target) else ():
        if not y.ndim or count not in (None, len(y)):
            raise ValueError(
                f"The output {name!r} has shape {y.shape}, but Parquet needs an entry for each row "
                "of the input. Write an .npz file, or pick other outputs with --fetch."
            )
    write(target, outputs)
