"""`lodtensor run`: a model over a file of inputs, a batch at a time."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import lodtensor as lt
from lodtensor.cli import npz, parquet
from lodtensor.cli.batching import obstacle
from lodtensor.cli.columns import Column, Piece, Source, note
from lodtensor.cli.progress import bar
from lodtensor.interop.files.container import replacing
from lodtensor.interop.model import Model

WRITERS = {".npz": npz, ".parquet": parquet, ".parq": parquet, ".pq": parquet}
BATCH_SIZE = 1024


def _pieces(
    model: Model, source: Source, fetch: list[str] | None, asked: int | None
) -> Iterable[Piece]:
    if source.count <= (size := asked or BATCH_SIZE):
        return [source.whole()]
    feeds = next(source.pieces(size)).tensors
    if (reason := obstacle(model, feeds, source.split, fetch)) is None:
        return source.pieces(size)
    if asked:
        raise ValueError(
            f"This model cannot run with --batch-size {asked}, as {reason}. Leave the option out "
            f"to score all {source.count} entries in one call."
        )
    note(f"all {source.count} entries are scored in one call, as for this model {reason}.")
    return [source.whole()]


def _renamed(columns: dict[str, Column], taken: Collection[str]) -> dict[str, Column]:
    kept = {}
    for name, column in columns.items():
        while name in taken or name in kept:
            name = f"input.{name}"
        kept[name] = column
    return kept


def _scored(
    model: Model, source: Source, pieces: Iterable[Piece], fetch: list[str] | None, as_table: bool
) -> Iterator[Piece]:
    with bar(source.count, "scoring") as progress:
        for feeds, others in pieces:
            outputs = dict(zip(fetch or model.fetches, model.run(feeds, fetch), strict=True))
            count = len(feeds[min(source.split)]) if source.split else 1
            for name, y in outputs.items() if as_table else ():
                rows = count if source.is_table or not y.ndim else len(next(iter(outputs.values())))
                if y.shape[:1] != (rows,):
                    raise ValueError(
                        f"The output {name!r} has shape {y.shape}, but Parquet needs an entry for "
                        "each row of the input. Write an .npz file, or pick other outputs with "
                        "--fetch."
                    )
            yield Piece(outputs, _renamed(others, outputs))
            progress.update(count)


def run(
    model_path: Path,
    path: Path,
    target: Path,
    fetch: list[str] | None,
    size: int | None,
    int8: bool,
) -> None:
    if (writer := WRITERS.get(target.suffix.lower())) is None:
        raise ValueError(f"{target} must end in .npz or .parquet.")
    is_read = target.resolve().is_relative_to(path.resolve())
    if target.exists() and (is_read or target.resolve() == model_path.resolve()):
        raise ValueError(f"The output {target} would replace an input.")
    model = lt.load_model(model_path)
    model = lt.quantize(model) if int8 and model.weights else model
    if not path.exists():
        raise FileNotFoundError(f"The input {path} does not exist.")
    source: Source = (parquet.Source if parquet.is_parquet(path) else npz.Source)(path, model)
    scored = _scored(model, source, _pieces(model, source, fetch, size), fetch, writer is parquet)
    with replacing(target) as draft, draft.open("wb") as file:
        writer.write(file, scored, _renamed(source.apart, fetch or model.fetches))
