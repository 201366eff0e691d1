"""`lodtensor run`: a model over a file of inputs, a batch at a time."""

from pathlib import Path

import lodtensor as lt
from lodtensor.cli import npz, parquet
from lodtensor.cli.batching import is_per_sequence
from lodtensor.cli.progress import progress
from lodtensor.interop.files.container import replacing
from lodtensor.ops.recurrent.schedule import join

WRITERS = {".npz": npz, ".parquet": parquet, ".parq": parquet, ".pq": parquet}


def run(
    model_path: Path, source: Path, target: Path, fetch: list[str] | None, size: int, int8: bool
) -> None:
    if (writer := WRITERS.get(target.suffix.lower())) is None:
        raise ValueError(f"{target} must end in .npz or .parquet.")
    is_read = target.resolve().is_relative_to(source.resolve())
    if target.exists() and (is_read or target.resolve() == model_path.resolve()):
        raise ValueError(f"The output {target} would replace an input.")
    model = lt.load_model(model_path)
    model = lt.quantize(model) if int8 and model.weights else model
    if not source.exists():
        raise FileNotFoundError(f"The input {source} does not exist.")
    reader = parquet if parquet.is_parquet(source) else npz
    feeds, others = reader.read(source, model)
    feeds = {name: model.network.checked(name, x) for name, x in feeds.items()}
    counted = [x for x in feeds.values() if x.levels or reader is parquet]
    count, pieces = len(counted[0]) if counted else None, [feeds]
    if count and is_per_sequence(model, feeds, fetch):
        starts = range(0, count, size)
        pieces = [{name: x[at : at + size] for name, x in feeds.items()} for at in starts]
    batches = [model.run(each, fetch) for each in progress(pieces, "scoring")]
    joined = [join(parts) if len(parts) > 1 else parts[0] for parts in zip(*batches, strict=True)]
    outputs = dict(zip(fetch or model.fetches, joined, strict=True))
    for name, y in outputs.items() if writer is parquet else ():
        if not y.ndim or count not in (None, len(y)):
            raise ValueError(
                f"The output {name!r} has shape {y.shape}, but Parquet needs an entry for each row "
                "of the input. Write an .npz file, or pick other outputs with --fetch."
            )
    kept = {}
    for name, column in others.items():
        while name in outputs or name in kept:
            name = f"input.{name}"
        kept[name] = column
    with replacing(target) as draft, draft.open("wb") as file:
        writer.write(file, kept, outputs)
