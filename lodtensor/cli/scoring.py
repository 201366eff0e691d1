"""`lodtensor run`: a model over a file of inputs, a batch at a time."""

import itertools
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

import lodtensor as lt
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
    if is_parquet(path):
        data = require("pyarrow.parquet", "arrow").ParquetDataset(path)
        require_feeds(path, data.schema.names, model)
        table = data.read(list(model.feeds))
        return {n: from_arrow(table[n], model.network.feed_spec(n).levels) for n in model.feeds}
    if path.exists() and not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is truncated, or is not an .npz file.")
    with np.load(path) as file:
        require_feeds(path, file.files, model)

        def lod(name: str) -> list[Any]:
            keys = (f"{name}.lod{depth}" for depth in itertools.count())
            return [file[key] for key in itertools.takewhile(file.files.__contains__, keys)]

        return {name: lt.LoDTensor(file[name], lod(name)) for name in model.feeds}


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
    # Only a ragged feed says for sure which axis is the batch.
    counts = {x.shape[:1] for x in feeds.values()}
    count = len(next(iter(feeds.values()))) if any(x.levels for x in feeds.values()) else 0
    starts = range(0, count, size) if len(counts) == 1 else range(0)
    batches = []
    for start in progress(starts, "scoring"):
        batches.append(
            model.run({name: x[start : start + size] for name, x in feeds.items()}, fetch)
        )
        if any(y.shape[:1] != (min(size, count - start),) for y in batches[-1]):
            batches = []  # an output that is not per sequence may depend on the whole batch
            break
    batches = batches or [model.run(feeds, fetch) for _ in progress([None], "scoring")]
    outputs = [join(parts) if len(parts) > 1 else parts[0] for parts in zip(*batches, strict=True)]
    write(target, dict(zip(fetch or model.fetches, outputs, strict=True)))
