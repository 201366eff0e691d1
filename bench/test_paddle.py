"""The attention LSTM and Baidu's LAC, against Paddle 2.6.2.

PADDLE_PYTHON names an interpreter that has Paddle. LAC_FOLDER names LAC's `lac_model` folder; see
examples/lac.py for how to get it.
"""

import contextlib
import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lodtensor as lt
from bench.inputs import ragged_lengths, sequences

pytestmark = pytest.mark.skipif("PADDLE_PYTHON" not in os.environ, reason="set PADDLE_PYTHON")


@contextlib.contextmanager
def paddle_peers(folder, threads, arrays, *model):
    """Paddle's answer, and a contender for each of its settings."""
    np.savez(folder / "inputs.npz", **arrays)
    script = Path(__file__).with_name("paddle_peer.py")
    command = [os.environ["PADDLE_PYTHON"], script, str(threads), "inputs.npz", "answer", *model]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # Paddle's idle threads would spin through the next contender's turn.
    environment = os.environ | {"KMP_BLOCKTIME": "20"}
    with subprocess.Popen(command, cwd=folder, env=environment, **pipes) as process:

        def turn(name):
            print(json.dumps(name), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        names = json.loads(process.stdout.readline())
        peers = {name: SimpleNamespace(turn=lambda name=name: turn(name)) for name in names}
        yield np.load(folder / "answer.npy"), peers


@pytest.mark.parametrize("hidden", [32, 64, 128, 256])
def test_attention_lstm(race, hidden, threads, tmp_path):
    layer, x = lt.nn.AttentionLSTM(hidden, hidden, rng=0), sequences(ragged_lengths(64), hidden)
    slots = "AttentionWeight", "AttentionBias", "LSTMWeight", "LSTMBias"
    arrays = dict(zip(slots, layer.state_dict().values(), strict=True))
    arrays |= {"X": x.data, "offsets": x.lod[0], "C0": np.zeros((len(x), hidden), np.float32)}
    with paddle_peers(tmp_path, threads, arrays) as (answer, peers):
        assert_allclose(layer(x)[0].data, answer, atol=1e-4)
        group = f"Attention LSTM, ragged 64 (mean 4x), {threads} thread(s)"
        race(group, f"hidden {hidden}", lambda: layer(x), peers, 16 * len(x.data) * hidden**2)


@pytest.mark.skipif("LAC_FOLDER" not in os.environ, reason="set LAC_FOLDER")
@pytest.mark.parametrize(("batch", "target"), [(64, 4), (1, 2)])
def test_lac(race, batch, target, threads, tmp_path):
    folder = Path(os.environ["LAC_FOLDER"]).resolve() / "model"
    model, lengths = lt.load_model(folder), ragged_lengths(128)
    ids = np.random.default_rng(0).integers(len(model.weights["word_emb"]), size=(sum(lengths), 1))
    words = lt.LoDTensor.from_lengths(ids, lengths)
    batches = [{"words": words[at : at + batch]} for at in range(0, len(words), batch)]

    def ours():
        return [model.run(each)[0].data for each in batches]

    arrays = {"words": ids, "offsets": words.lod[0], "batch": batch}
    with paddle_peers(tmp_path, threads, arrays, folder) as (answer, peers):
        assert np.mean(np.concatenate(ours()) == answer) > 0.999
        race(
            f"LAC at batch {batch} ({target}x)",
            f"{len(ids)} tokens, {threads} thread(s)",
            ours,
            peers,
        )
