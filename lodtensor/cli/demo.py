"""`lodtensor demo`: a BiLSTM-CRF learns to put the spaces back into Python's help texts."""

import time
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import ArrayLike

import lodtensor as lt
from lodtensor.cli.progress import progress
from lodtensor.jit.arrays import Array

BATCH = 48
HELD_OUT = 8  # one topic in so many


class Tagger(lt.nn.Module):
    def __init__(self, rng: np.random.Generator) -> None:
        self.embedding = lt.nn.Embedding(256, 32, rng=rng)
        self.lstm = lt.nn.LSTM(32, 64, num_layers=2, bidirectional=True, rng=rng)
        self.scores = lt.nn.Linear(128, 2, rng=rng)
        self.crf = lt.nn.CRF(2, rng=rng)

    def emissions(self, text: lt.LoDTensor) -> lt.LoDTensor:
        return self.scores(self.lstm(self.embedding(text))[0])

    def loss(self, text: lt.LoDTensor, spaces: lt.LoDTensor) -> lt.LoDTensor:
        return lt.mean(self.crf(self.emissions(text), spaces))

    def __call__(self, text: lt.LoDTensor) -> lt.LoDTensor:
        return self.crf.decode(self.emissions(text))


def corpus() -> tuple[lt.LoDTensor, lt.LoDTensor]:
    """Topics of lines of bytes with the spaces gone, and which bytes came after a space."""
    seen: set[bytes] = set()  # topics quote each other, and no line may be on both sides
    texts, spaces = [], []
    for topic in topics.values():
        lines = dict.fromkeys(b" ".join(line.split()) for line in topic.encode().splitlines())
        fresh = [np.frombuffer(line, np.uint8) for line in lines if line and line not in seen]
        seen.update(lines)
        texts.append([line[line != 32] for line in fresh])
        spaces.append([np.append(0, line[:-1] == 32)[line != 32] for line in fresh])
    return lt.LoDTensor.from_sequences(texts, 2), lt.LoDTensor.from_sequences(spaces, 2)


def lines_of(x: lt.LoDTensor) -> lt.LoDTensor:
    return lt.LoDTensor(x.data, x.lod[1:])


def train(
    model: Tagger, text: lt.LoDTensor, spaces: lt.LoDTensor, epochs: int, rng: np.random.Generator
) -> None:
    count = len(text) // BATCH
    batches = [b for _ in range(epochs) for b in np.array_split(rng.permutation(len(text)), count)]
    optimizer = lt.nn.Adam(model, lt.nn.cosine_schedule(0.01, len(batches), 10), clip_norm=5.0)
    gradient = lt.grad(Tagger.loss)
    for batch in progress(batches, "training"):
        optimizer.step(gradient(model, text[batch], spaces[batch]))
    padded = sum(len(batch) * text.lengths()[batch].max() for batch in batches)
    print(f"Padded batches would have had {padded / (epochs * len(text.data)):.2f} times the rows.")


def numpy_lstm(weights: dict[str, Array], rows: Array) -> Array:
    """The same two-layer bidirectional LSTM on one sequence, in plain float64 NumPy."""
    for layer in ("_l0", "_l1"):
        directions = []
        for suffix, order in ((layer, slice(None)), (f"{layer}_reverse", slice(None, None, -1))):
            w_x, w_h, b_x, b_h = (value for name, value in weights.items() if name.endswith(suffix))
            h = c = np.zeros(w_h.shape[1])
            outputs = []
            for x in rows[order]:
                i, f, g, o = np.split(w_x @ x + w_h @ h + b_x + b_h, 4)
                c = c / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
                outputs.append(h := np.tanh(c) / (1 + np.exp(-o)))
            directions.append(outputs[order])
        rows = np.hstack(directions)
    return rows


def encode(model: Tagger, text: lt.LoDTensor) -> None:
    x = model.embedding(text)
    model.lstm(x[:1])
    start = time.perf_counter()
    y, _ = model.lstm(x)
    rate = len(x.data) / (time.perf_counter() - start)
    expected = numpy_lstm(model.lstm.state_dict(), x[1][0].data)
    error = np.abs(y[1][0].data - expected).max()
    print(f"The LSTM encodes {rate:,.0f} bytes a second; a sample is within {error:.0e} of NumPy.")


def restored(text: Array, spaces: ArrayLike) -> str:
    return np.insert(text, np.flatnonzero(spaces), 32).tobytes().decode(errors="replace")


def run(epochs: int) -> None:
    rng = np.random.default_rng(0)
    text, spaces = corpus()
    print(f"{len(text)} topics, {len(text.lengths()):,} lines, {len(text.data):,} bytes.")
    print("The first run also compiles the kernels.", flush=True)
    held_out, model = np.arange(len(text)) % HELD_OUT == 0, Tagger(rng)
    train(model, lines_of(text[~held_out]), lines_of(spaces[~held_out]), epochs, rng)
    encode(model, text)

    text, truth = lines_of(text[held_out]), spaces[held_out].data
    guess = model(text)
    print(
        f"Accuracy on held-out topics: {np.mean(guess.data == truth):.1%} of bytes. "
        f"Never adding a space gives {np.mean(truth == 0):.1%}."
    )
    for line in rng.choice(np.flatnonzero(text.lengths() > 50), 4, replace=False):
        print(
            f"\n  {restored(text[line].data, [])}\n  {restored(text[line].data, guess[line].data)}"
        )
