"""Generation and ragged attention against PyTorch.

pip fetches the wheel of g2p-en, for its weights, once into the library's cache folder.
"""

import io
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn import functional

import lodtensor as lt
from bench.inputs import ragged_lengths, sequences
from lodtensor.jit.cache import root_folder

pytestmark = pytest.mark.usefixtures("short_turns")

START, END, LONGEST, BEAM = 2, 3, 20, 4
GRU_NAMES = {"w_ih": "weight_ih", "w_hh": "weight_hh", "b_ih": "bias_ih", "b_hh": "bias_hh"}


@pytest.fixture(scope="module")
def weights():
    folder = root_folder() / "g2p_en"
    if not any(folder.glob("*.whl")):
        download = "download", "--quiet", "--no-deps", "--dest", folder, "g2p-en==2.1.0"
        if subprocess.run([sys.executable, "-m", "pip", *download], check=False).returncode:
            pytest.skip(f"pip could not put the wheel of g2p-en 2.1.0 into {folder}")
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        return dict(np.load(io.BytesIO(wheel.read("g2p_en/checkpoint20.npz"))))


def gru_state(weights, part):
    return {f"{name}_l0": weights[f"{part}_{own}"] for own, name in GRU_NAMES.items()}


def encoded_words(weights, count):
    """The encoder's last states for English words: those of Python's own manual."""
    from pydoc_data.topics import topics

    words = {w for w in " ".join(topics.values()).split() if w.isascii() and w.isalpha()}
    words = sorted({each.lower() for each in words})
    words = np.random.default_rng(0).choice(words, count) if count > 1 else ["generation"]
    ids = lt.LoDTensor.from_sequences([[*(ord(c) - 94 for c in word), 2] for word in words])
    encoder = lt.nn.GRU.from_state_dict(gru_state(weights, "enc"))
    return encoder(lt.embedding(ids, weights["enc_emb"]))[1].data[0]


class Pronouncer(lt.nn.Module):
    def __init__(self, weights):
        self.table, self.w, self.b = (lt.parameter(weights[n]) for n in ("dec_emb", "fc_w", "fc_b"))
        self.gru = lt.nn.GRU.from_state_dict(gru_state(weights, "dec"))

    @lt.cell
    def decode(self, last, state):
        h, state = self.gru.step(lt.embedding(last, self.table), state)
        return lt.linear(h, self.w, self.b), state


class TorchPronouncer:
    """Batched loops that drop what has finished."""

    def __init__(self, weights):
        self.table, self.w, self.b = (torch.tensor(weights[n]) for n in ("dec_emb", "fc_w", "fc_b"))
        self.gru = [torch.tensor(weights[f"dec_{name}"]) for name in GRU_NAMES]

    def step(self, last, h):
        h = torch.gru_cell(self.table[last], h, *self.gru)
        return functional.linear(h, self.w, self.b), h

    @torch.inference_mode()
    def greedy(self, h):
        ids = torch.full((len(h), LONGEST), END)
        live, last = torch.arange(len(h)), torch.full((len(h),), START)
        for t in range(LONGEST):
            logits, h = self.step(last, h)
            ids[live, t] = last = logits.argmax(1)
            if not (goes_on := last != END).all():
                live, last, h = live[goes_on], last[goes_on], h[goes_on]
                if not len(live):
                    break
        return ids

    @torch.inference_mode()
    def beam(self, h):
        """A finished hypothesis stays in its beam, and repeats the end at no cost."""
        batch, size = len(h), len(self.b)
        ids, scores = torch.full((batch, BEAM, LONGEST), END), torch.zeros(batch, BEAM)
        live, last, totals = (
            torch.arange(batch),
            torch.full((batch, 1), START),
            torch.zeros(batch, 1),
        )
        stay = torch.full((size,), -torch.inf).index_fill(0, torch.tensor(END), 0)
        for t in range(LONGEST):
            logits, h = self.step(last.ravel(), h)
            terms = logits.log_softmax(1).view(*last.shape, size)
            terms = torch.where((last == END)[..., None], stay, terms)
            totals, items = (totals[..., None] + terms).flatten(1).topk(BEAM)
            parents, last = items // size, items % size
            h = h.view(len(live), -1, h.shape[-1])[torch.arange(len(live))[:, None], parents]
            ids[live] = ids[live[:, None], parents]
            ids[live, :, t], scores[live] = last, totals
            if not (goes_on := (last != END).any(1)).all():
                live, last, totals, h = live[goes_on], last[goes_on], totals[goes_on], h[goes_on]
                if not len(live):
                    break
            h = h.flatten(0, 1)
        return ids, scores


@pytest.mark.parametrize("count", [1, 256])
def test_search(race, weights, count, threads):
    ours, theirs, h = Pronouncer(weights), TorchPronouncer(weights), encoded_words(weights, count)
    state, given = h[:, None], torch.tensor(h)
    options = {"start": START, "end": END, "max_length": LONGEST}
    found = ours.decode.generate(state, **options)
    assert found.data.tolist() == [i for i in theirs.greedy(given).ravel().tolist() if i != END]
    scores = ours.decode.beam_search(state, beam_size=BEAM, **options)[1]
    assert_allclose(lt.sequence_pool(scores, "first").data, theirs.beam(given)[1][:, 0], atol=1e-4)
    group = f"Searching with g2p's decoder (mean 4x, none under 3x), {threads} thread(s)"
    peers = {"PyTorch": lambda: theirs.greedy(given)}
    race(group, f"greedy, {count} word(s)", lambda: ours.decode.generate(state, **options), peers)
    peers = {"PyTorch": lambda: theirs.beam(given)}
    case = f"beam of {BEAM}, {count} word(s)"
    race(group, case, lambda: ours.decode.beam_search(state, beam_size=BEAM, **options), peers)


def padded_groups(x, count):
    """Sorted by length into some padded batches, each with the mask of its real places."""
    groups = np.array_split(np.argsort(x.lengths()), count)
    masks = [torch.tensor(lt.sequence_mask(x.lengths()[each]).data) for each in groups]
    return [
        (torch.tensor(x[each].to_padded()), mask) for each, mask in zip(groups, masks, strict=True)
    ]


def torch_attention(qkv, count, causal, trains):
    batches = []
    for group in zip(*(padded_groups(x, count) for x in qkv), strict=True):
        heads = [x.transpose(1, 2).requires_grad_(trains) for x, _ in group]
        mask = group[0][1]  # a causal query never sees the padding behind it
        batches.append((heads, None if causal or mask.all() else mask[:, None, None]))

    def run():
        for heads, mask in batches:
            out = functional.scaled_dot_product_attention(*heads, mask, is_causal=causal)
            if trains:
                torch.autograd.grad(out, heads, out)

    return run


@pytest.mark.parametrize("trains", [False, True], ids=["forward", "training"])
@pytest.mark.parametrize(
    ("batch", "stretch", "heads", "width", "causal"),
    [(64, 1, 4, 16, False), (64, 1, 8, 64, False), (32, 4, 4, 32, True), (8, 16, 4, 64, False)],
)
def test_attention(race, batch, stretch, heads, width, causal, trains, threads):
    lengths = ragged_lengths(batch) * stretch
    qkv = [sequences(lengths, heads * width, seed=seed).reshape(heads, width) for seed in range(3)]

    def attend(*qkv):
        return lt.sequence_attention(*qkv, causal=causal)

    def train():
        out, pullback = lt.vjp(attend, *qkv)
        return pullback(out)

    counts = {"padded": 1, "buckets": 4, "singly": batch}
    peers = {f"PyTorch, {k}": torch_attention(qkv, n, causal, trains) for k, n in counts.items()}
    flops = int(np.sum(lengths**2)) * heads * width * (14 if trains else 4) // (1 + causal)
    case = f"{batch} of about {20 * stretch}, {heads} heads of {width}"
    case += ", causal" * causal + ", training" * trains
    group = f"Ragged self-attention (mean 2x, none under 1.5x), {threads} thread(s)"
    race(group, case, train if trains else lambda: attend(*qkv), peers, flops)


WORDS, TAGS, SIZE, HEADS, LAYERS, BATCH = 2000, 17, 64, 4, 2, 32


class Block(lt.nn.Module):
    def __init__(self):
        self.self_attn = lt.nn.MultiheadAttention(SIZE, HEADS)
        self.linear1, self.linear2 = lt.nn.Linear(SIZE, 2 * SIZE), lt.nn.Linear(2 * SIZE, SIZE)
        self.norm1, self.norm2 = lt.nn.LayerNorm(SIZE), lt.nn.LayerNorm(SIZE)

    def __call__(self, x):
        x = self.norm1(x + self.self_attn(x))
        return self.norm2(x + self.linear2(lt.relu(self.linear1(x))))


class Tagger(lt.nn.Module):
    def __init__(self):
        self.words, self.positions = lt.nn.Embedding(WORDS, SIZE), lt.nn.Embedding(256, SIZE)
        self.blocks, self.out = [Block() for _ in range(LAYERS)], lt.nn.Linear(SIZE, TAGS)

    def loss(self, words, tags):
        x = self.words(words) + self.positions(lt.sequence_positions(words))
        for block in self.blocks:
            x = block(x)
        return lt.cross_entropy(self.out(x), tags)


class TorchTagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.positions = torch.nn.Embedding(WORDS, SIZE), torch.nn.Embedding(256, SIZE)
        block = torch.nn.TransformerEncoderLayer
        blocks = [block(SIZE, HEADS, 2 * SIZE, 0.0, batch_first=True) for _ in range(LAYERS)]
        self.blocks, self.out = torch.nn.ModuleList(blocks), torch.nn.Linear(SIZE, TAGS)

    def loss(self, words, mask):
        x = self.words(words) + self.positions.weight[: words.shape[1]]
        for block in self.blocks:
            x = block(x, src_key_padding_mask=~mask)
        return functional.cross_entropy(self.out(x[mask]), words[mask] % TAGS)


def test_an_epoch_of_a_transformer_tagger(race, threads):
    lengths = ragged_lengths(16 * BATCH)
    data = np.random.default_rng(0).integers(WORDS, size=lengths.sum())
    words, ours, theirs = lt.LoDTensor.from_lengths(data, lengths), Tagger(), TorchTagger()
    ours.load_state_dict(theirs.state_dict())
    expected = theirs.loss(*padded_groups(words[:BATCH], 1)[0]).item()
    assert_allclose(float(ours.loss(words[:BATCH], words[:BATCH] % TAGS)), expected, rtol=1e-5)
    batches = [(x := words[at : at + BATCH], x % TAGS) for at in range(0, len(words), BATCH)]
    buckets, gradient = padded_groups(words, len(batches)), lt.compile(lt.grad(Tagger.loss))
    own, other = lt.nn.Adam(ours), torch.optim.Adam(theirs.parameters(), fused=True)

    def epoch():
        for batch in batches:
            own.step(gradient(ours, *batch))

    def torch_epoch():
        for bucket in buckets:
            other.zero_grad()
            theirs.loss(*bucket).backward()
            other.step()

    group = f"An epoch of a Transformer tagger (2x), {threads} thread(s)"
    race(group, f"{len(words)} sentences, width {SIZE}", epoch, {"PyTorch, buckets": torch_epoch})
