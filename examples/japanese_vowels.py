"""Tell nine speakers apart from a few frames of speech: UCI's JapaneseVowels (Kudo et al. 1999).

    python examples/japanese_vowels.py FOLDER [--compare]

FOLDER holds JapaneseVowels_TRAIN.ts and JapaneseVowels_TEST.ts. The `aeon` package ships them in
aeon/datasets/data/JapaneseVowels. `--compare` trains the same model in PyTorch too.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np

import lodtensor as lt

EPOCHS, BATCH, RATE = 30, 27, 5e-3


def read(path):
    """Each line after @data is a series: channels split by ':', values by ',', the label last."""
    series, labels = [], []
    for line in path.read_text(encoding="utf-8-sig").partition("@data")[2].split():
        *channels, label = line.split(":")
        series.append(np.array([channel.split(",") for channel in channels], np.float32).T)
        labels.append(int(label) - 1)
    if not series:
        raise SystemExit(f"{path} has no series after a line '@data'.")
    return lt.LoDTensor.from_sequences(series), np.array(labels)


class Classifier(lt.nn.Module):
    def __init__(self, rng):
        self.lstm = lt.nn.LSTM(12, 64, rng=rng)
        self.speakers = lt.nn.Linear(64, 9, rng=rng)

    def __call__(self, x):
        _, (h, _) = self.lstm(x)
        return self.speakers(h[0])


def with_lodtensor(x, labels, seed):
    """A function that trains on one batch, and one that predicts."""
    model = Classifier(np.random.default_rng(seed))
    optimizer = lt.nn.Adam(model, RATE)
    gradient = lt.grad(lambda model, batch: lt.cross_entropy(model(x[batch]), labels[batch]))
    return lambda batch: optimizer.step(gradient(model, batch)), lambda x: lt.argmax(model(x)).data


def with_pytorch(x, labels, seed):
    """The same on padded batches, which PyTorch runs faster than packed ones."""
    import torch

    torch.manual_seed(seed)
    lstm, speakers = torch.nn.LSTM(12, 64, batch_first=True), torch.nn.Linear(64, 9)
    optimizer = torch.optim.Adam([*lstm.parameters(), *speakers.parameters()], RATE, fused=True)
    padded, lengths, labels = map(torch.tensor, (x.to_padded(), x.lengths(), labels))

    def scores(padded, lengths):
        return speakers(lstm(padded[:, : lengths.max()])[0][range(len(lengths)), lengths - 1])

    def train(batch):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(
            scores(padded[batch], lengths[batch]), labels[batch]
        ).backward()
        optimizer.step()

    return (
        train,
        lambda x: scores(*map(torch.tensor, (x.to_padded(), x.lengths()))).argmax(1).numpy(),
    )


def main(folder, compare):
    (x, labels), (test, answers) = (
        read(folder / f"JapaneseVowels_{p}.ts") for p in ("TRAIN", "TEST")
    )
    x, test = ((each - x.data.mean(0)) / x.data.std(0) for each in (x, test))
    for library in [with_lodtensor, with_pytorch][: 1 + compare]:
        accuracies, times = [], []
        for seed in range(5):
            train, predict = library(x, labels, seed)
            rng = np.random.default_rng(seed)
            for _ in range(EPOCHS):
                start = time.perf_counter()
                for batch in np.array_split(rng.permutation(len(x)), -(-len(x) // BATCH)):
                    train(batch)
                times.append(time.perf_counter() - start)
            accuracies.append(f"{np.mean(predict(test) == answers):.1%}")
        epoch = statistics.median(times) * 1000
        print(f"{library.__name__}: accuracy {', '.join(accuracies)}; {epoch:.1f} ms an epoch")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--compare", action="store_true")
    main(**vars(parser.parse_args()))
