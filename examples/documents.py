"""A hierarchical model: a GRU reads each sentence, starting from what the document said so far.

The toy task needs both levels. Does a document have a sentence that starts with the word that the
previous sentence ended with?
"""

import numpy as np

import lodtensor as lt

WORDS, SIZE = 4, 32


def documents(rng, count):
    nested = [
        [rng.integers(WORDS, size=rng.integers(1, 5)) for _ in range(rng.integers(2, 5))]
        for _ in range(count)
    ]
    labels = [any(a[-1] == b[0] for a, b in zip(each, each[1:], strict=False)) for each in nested]  # noqa: RUF007
    return lt.LoDTensor.from_sequences(nested, levels=2), np.array(labels)


class Reader(lt.nn.Module):
    def __init__(self, rng):
        self.embedding = lt.nn.Embedding(WORDS, 16, rng=rng)
        self.words = lt.nn.GRU(16, SIZE, rng=rng)
        self.sentences = lt.nn.GRU(SIZE, SIZE, rng=rng)
        self.out = lt.nn.Linear(SIZE, 2, rng=rng)

    @lt.cell
    def read(self, sentence, state):
        """One step is one sentence, of shape (None, 16)."""
        _, last = self.words(sentence, state)
        return self.sentences.step(last[0], state)

    def __call__(self, text):
        _, state = self.read(self.embedding(text), init=np.zeros((1, SIZE)), level=0)
        return self.out(state[:, 0])


def main():
    rng = np.random.default_rng(0)
    model = Reader(rng)
    optimizer = lt.nn.Adam(model, lt.nn.cosine_schedule(0.02, 500), clip_norm=1.0)
    gradient = lt.grad(lambda model, text, labels: lt.cross_entropy(model(text), labels))
    for _ in range(500):
        optimizer.step(gradient(model, *documents(rng, 64)))
    text, labels = documents(rng, 1000)
    accuracy = np.mean(lt.argmax(model(text)).data == labels)
    baseline = max(labels.mean(), 1 - labels.mean())
    print(f"Accuracy {accuracy:.1%}; always giving one answer: {baseline:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
