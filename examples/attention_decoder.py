"""An encoder and an attention decoder learn to reverse digits, then search with a beam."""

import numpy as np

import lodtensor as lt

START, END, SYMBOLS, SIZE = 10, 11, 12, 48


class Translator(lt.nn.Module):
    def __init__(self, rng):
        self.embedding = lt.nn.Embedding(SYMBOLS, 16, rng=rng)
        self.encoder = lt.nn.GRU(16, SIZE // 2, bidirectional=True, rng=rng)
        self.keys = lt.nn.Linear(SIZE, SIZE, rng=rng)
        self.score = lt.nn.Linear(SIZE, 1, bias=False, rng=rng)
        self.gru = lt.nn.GRU(16 + SIZE, SIZE, rng=rng)
        self.out = lt.nn.Linear(2 * SIZE, SYMBOLS, rng=rng)

    def encode(self, digits):
        source, last = self.encoder(self.embedding(digits))
        return source, lt.concat(list(last))[:, None]

    @lt.cell
    def decode(self, symbol, state, source):
        """`source` is this sequence's own (S, SIZE) part of the encoder's output."""
        weights = lt.softmax(self.score(lt.tanh(self.keys(source) + state[0]))[:, 0])
        attended = weights @ source
        h, state = self.gru.step(lt.concat([self.embedding(symbol), attended]), state)
        return self.out(lt.concat([h, attended])), state

    def loss(self, digits):
        def marks(symbol):
            return lt.LoDTensor.from_sequences([[symbol]] * len(digits))

        answer = lt.sequence_reverse(digits)
        source, state = self.encode(digits)
        scores, _ = self.decode(lt.sequence_concat([marks(START), answer]), state, context=source)
        return lt.cross_entropy(scores, lt.sequence_concat([answer, marks(END)]))

    def translate(self, digits):
        source, state = self.encode(digits)
        ids, _ = self.decode.beam_search(state, start=START, end=END, max_length=20, context=source)
        return [hypotheses[0].tolist() for hypotheses in ids.to_sequences()]


def numbers(rng, count):
    return lt.LoDTensor.from_sequences(
        [rng.integers(10, size=n) for n in rng.integers(1, 10, count)]
    )


def main():
    rng = np.random.default_rng(0)
    model = Translator(rng)
    optimizer = lt.nn.Adam(model, lt.nn.cosine_schedule(0.01, 500), clip_norm=1.0)
    for _ in range(500):
        optimizer.step(lt.grad(Translator.loss)(model, numbers(rng, 64)))
    digits = numbers(rng, 200)
    pairs = list(zip(digits.to_sequences(), model.translate(digits), strict=True))
    for given, answer in pairs[:3]:
        print(*given, "->", *answer)
    accuracy = np.mean([given.tolist() == answer[::-1] for given, answer in pairs])
    print(f"{accuracy:.1%} of new numbers are reversed exactly.")
    return accuracy


if __name__ == "__main__":
    main()
