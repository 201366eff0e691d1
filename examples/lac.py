"""Segment and tag Chinese text with Baidu's LAC (Apache-2.0), with no Paddle installed.

The models come inside LAC's source archive, whose setup script needs an old setuptools:

    python -m venv fetch && fetch/bin/pip install "setuptools==65.*" wheel
    fetch/bin/pip download --no-deps --no-build-isolation LAC==2.1.2 && tar xf LAC-2.1.2.tar.gz
    echo 今天天气不错。 | python examples/lac.py LAC-2.1.2/LAC/lac_model
"""

import argparse
import itertools
import math
import sys
from pathlib import Path

import lodtensor as lt


def pairs(file, separator="\t"):
    """Only the newline is stripped, since a space is a word."""
    lines = file.read_text(encoding="utf-8").split("\n")
    return [each for each in (line.split(separator) for line in lines) if len(each) == 2]


class Tagger:
    def __init__(self, folder):
        self.model, conf = lt.load_model(folder), Path(folder) / "conf"
        self.ids = {word: int(number) for number, word in pairs(conf / "word.dic")}
        self.tags = {int(number): tag for number, tag in pairs(conf / "tag.dic")}
        self.half_width = dict(pairs(conf / "q2b.dic"))
        counts = pairs(conf / "small_seg.dic", " ")
        self.known = {word for word, _ in counts}
        self.longest = max(map(len, self.known))
        self.cost = math.log(sum(int(count) for _, count in counts))

    def pieces(self, text):
        """The cut into known words and single characters that has the best score."""
        best = {len(text): (0.0, None)}
        for start in reversed(range(len(text))):
            ends = range(start + 1, min(start + self.longest, len(text)) + 1)
            best[start] = max(
                (math.log(end - start) - self.cost + best[end][0], end)
                for end in ends
                if end == start + 1 or text[start:end] in self.known
            )
        start = 0
        while start < len(text):
            yield text[start : best[start][1]]
            start = best[start][1]

    def tokens(self, text):
        def is_latin(piece):
            return len(piece) == 1 and piece.isascii() and piece.isalnum()

        for joins, group in itertools.groupby(self.pieces(text), is_latin):
            for piece in ["".join(group)] if joins else group:
                yield from [piece] if piece in self.ids else piece

    def id_of(self, token):
        return self.ids.get(self.half_width.get(token, token), self.ids["OOV"])

    def words(self, tokens, tag_ids):
        """(word, label) pairs. A tag that ends in B or S begins a word."""
        words = []
        for token, tag in zip(tokens, map(self.tags.get, tag_ids), strict=True):
            start = words.pop()[0] if words and tag[-1] not in "BS" else ""
            words.append((start + token, tag[:-2]))
        return words

    def __call__(self, lines):
        tokens = [list(self.tokens(line)) for line in lines]
        ids = lt.LoDTensor.from_sequences([list(map(self.id_of, each)) for each in tokens])
        tags = self.model.run({"words": ids})[0]
        return list(map(self.words, tokens, (each[:, 0] for each in tags.to_sequences())))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="LAC's lac_model folder; the text is read from stdin")
    tagger = Tagger(parser.parse_args().folder)
    for words in tagger(sys.stdin.buffer.read().decode("utf-8-sig").splitlines()):
        print(" ".join(f"{word}/{label}" for word, label in words))
