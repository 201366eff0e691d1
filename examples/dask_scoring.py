"""Score a Parquet data set on Dask. A model pickles, so it travels to the workers with the task.

    python examples/dask_scoring.py

This needs dask[dataframe]. It makes a small data set and a model in a temporary folder.
"""

import tempfile
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import lodtensor as lt


def score(partition, model):
    lt.set_num_threads(1)  # Dask already keeps every core busy
    words = lt.LoDTensor.from_arrow(pa.array(partition["words"], pa.list_(pa.int64())))
    (scores,) = model.run({"words": words})
    return partition[["id"]].assign(score=scores.data)


def main():
    rng = np.random.default_rng(0)
    words = lt.LoDTensor.from_sequences(
        [rng.integers(99, size=n) for n in rng.integers(30, size=400)]
    )
    embedding, gru = lt.nn.Embedding(99, 16, rng=rng), lt.nn.GRU(16, 32, rng=rng)

    def predict(words):
        return lt.sigmoid(lt.sum(gru(embedding(words))[1][0], axis=-1))

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        lt.export(folder / "model.safetensors", predict, words=words)
        table = pa.table({"id": range(len(words)), "words": words.to_arrow()})
        for part in range(4):
            pq.write_table(table.slice(100 * part, 100), folder / f"{part}.parquet")

        model = lt.load_model(folder / "model.safetensors")
        data = dd.read_parquet(str(folder / "*.parquet"), dtype_backend="pyarrow")
        scored = data.map_partitions(score, model, meta={"id": "int64", "score": "float32"})
        result = scored.compute(scheduler="processes", num_workers=2)
    difference = np.abs(result["score"].to_numpy() - predict(words).data).max()
    print(f"Scored {len(result)} rows on Dask, within {difference:.0e} of one direct call.")
    return difference


if __name__ == "__main__":
    main()
