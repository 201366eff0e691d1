"""The fused loop on the GPU, forward and backward, against the CPU."""

import numpy as np
import pytest

import lodtensor as lt
from lodtensor import nn
from tests.cuda.compare import assert_same_on_gpu, moved, thorough
from tests.helpers import assert_trees_close, ragged
from tests.test_generated_steps import MATRIX_MOVES, MOVES, matrix_case

LENGTHS = [2, 0, 3, 1, 3]


def floats(rng, lengths, *row_shape):
    return ragged(rng, lengths, *row_shape, dtype=np.float32)


def dense(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def call(layer, *arguments):
    return layer(*arguments)


LAYERS = {
    "RNN": lambda: nn.RNN(3, 4, rng=0),
    "LSTM": lambda: nn.LSTM(3, 4, rng=0),
    "LSTM, projected": lambda: nn.LSTM(3, 4, proj_size=2, rng=0),
    "LSTM, zoneout": lambda: nn.LSTM(3, 4, zoneout=0.25, rng=0),
    "GRU": lambda: nn.GRU(3, 4, rng=0),
    "GRU, reset before": lambda: nn.GRU(3, 4, reset_after=False, rng=0),
    "PeepholeLSTM": lambda: nn.PeepholeLSTM(3, 4, rng=0),
    "LayerNormLSTM": lambda: nn.LayerNormLSTM(3, 5, rng=0),
    "LayerNormGRU": lambda: nn.LayerNormGRU(3, 4, rng=0),
    "SLSTM": lambda: nn.SLSTM(3, 4, rng=0),
    "MinGRU": lambda: nn.MinGRU(3, 4, rng=0),
    "IndRNN": lambda: nn.IndRNN(3, 4, rng=0),
    "GatedFeedbackLSTM": lambda: nn.GatedFeedbackLSTM(3, 4, rng=0),
    "AttentionLSTM": lambda: nn.AttentionLSTM(3, 4, scale=True, rng=0),
}


QUICK = "RNN", "LSTM", "LSTM, projected", "GRU", "LayerNormGRU", "MinGRU"


@pytest.mark.parametrize("name", [name if name in QUICK else thorough(name) for name in LAYERS])
def test_a_layer_takes_one_loop_each_way(name, rng, loops):
    assert_same_on_gpu(call, LAYERS[name](), floats(rng, LENGTHS, 3))
    assert len(loops()) == 2


@pytest.mark.parametrize(
    "lengths", [[3], [1, 2, 0], [1] * 67 + [2], [0, 0], []], ids=lambda each: f"{len(each)}"
)
def test_any_batch(lengths, rng):
    state = tuple(dense(rng, 1, len(lengths), 4) for _ in range(2))
    assert_same_on_gpu(call, LAYERS["LSTM"](), floats(rng, lengths, 3), state)


@pytest.mark.parametrize("batch_first", [False, True])
def test_dense_input_in_both_directions(batch_first, rng):
    layer = nn.GRU(3, 4, 2, batch_first=batch_first, bidirectional=True, rng=0)
    assert_same_on_gpu(call, layer, dense(rng, 2, 3, 3))


def test_inference(rng):
    layer = nn.GRU(3, 4, 2, bidirectional=True, rng=0)
    assert_same_on_gpu(call, layer, floats(rng, LENGTHS, 3), gradients=False)
    assert_same_on_gpu(call, layer, dense(rng, 2, 1, 3), dense(rng, 4, 1, 4), gradients=False)


@pytest.mark.thorough
def test_float64(rng):
    layer = nn.GRU(3, 4, dtype=np.float64, rng=0)
    assert_same_on_gpu(call, layer, ragged(rng, LENGTHS, 3), tolerance=1e-12)


def test_steps_continue_a_stream(rng):
    def two_steps(layer, a, b):
        return layer.step(b, layer.step(a)[1])

    assert_same_on_gpu(two_steps, LAYERS["LSTM"](), dense(rng, 2, 3), dense(rng, 2, 3))


def test_a_compiled_model(rng):
    def model(table, layer, head, ids):
        return lt.relu(head(layer(table(ids))[0]))

    parts = nn.Embedding(6, 16, rng=0), nn.GRU(16, 4, bidirectional=True, rng=0), nn.Linear(8, 2)
    ids = lt.LoDTensor.from_sequences([[1, 5, 0], [], [2]])
    assert_same_on_gpu(lt.compile(model), *parts, ids, gradients=False, waits=2)


def test_a_compiled_gradient(rng):
    gradient = lt.compile(lt.value_and_grad(lambda layer, x: lt.mean(layer(x)[0])))
    assert_same_on_gpu(gradient, LAYERS["RNN"](), floats(rng, LENGTHS, 3), gradients=False)


def attending(p, x, h, context):
    source, gain = context
    found = lt.sequence_softmax(source @ x) @ source
    h = lt.tanh((found * gain) @ p + h / (1 + lt.max(abs(h))) - lt.min(x))
    return h, h


@pytest.mark.parametrize("fuse", [True, thorough(False)])
def test_contexts_and_resets(fuse, rng, loops):
    cell = lt.cell(attending, fuse=fuse)

    def run(p, x, context, flags):
        return cell(p, x, init=lt.zeros_like(p[0]), context=context, reset=flags, reverse=True)

    x, context = floats(rng, LENGTHS, 3), (floats(rng, [2, 1, 0, 9, 4], 3), dense(rng, 5, 3))
    assert_same_on_gpu(run, dense(rng, 3, 4), x, context, x[..., 0] > 0.5)
    assert len(loops()) == 2 * fuse


@pytest.mark.parametrize("lengths", [[[2, 0, 1], [2, 0, 1]], [[0], []]])
def test_steps_over_sub_sequences(lengths, rng):
    @lt.cell
    def outer(layer, sentence, total):
        total = total * 0.5 + lt.sequence_pool(layer(sentence)[0], "last")
        return total, total

    def run(layer, x, start):
        return outer(layer, x, init=start, level=0)

    assert_same_on_gpu(run, LAYERS["RNN"](), floats(rng, lengths, 3), dense(rng, 4))


@pytest.mark.thorough
def test_the_gradient_sees_the_masks_that_were_drawn(rng):
    layer = nn.RNN(3, 4, 2, dropout=0.3, recurrent_dropout=0.3, zoneout=0.3, rng=0).to("cuda")
    x, direction = (floats(rng, [3, 2], 3).to("cuda") for _ in range(2))

    def loss(x):
        return lt.sum(layer(x, rng=np.random.default_rng(0))[0])

    slope = (loss(x + direction * 0.01) - loss(x - direction * 0.01)) / 0.02
    assert float(lt.sum(lt.grad(loss)(x) * direction)) == pytest.approx(float(slope), abs=1e-3)
    assert float(loss(x)) != pytest.approx(float(lt.sum(layer(x)[0])))


def test_a_real_size_is_persistent(rng, loops, monkeypatch):
    from tests.cuda import simulator

    monkeypatch.setattr(simulator, "shape", simulator.FULL)
    monkeypatch.setattr("lodtensor.jit.cuda.scratch.THREADS", simulator.FULL[0])
    assert_same_on_gpu(call, nn.LSTM(3, 64, rng=0), floats(rng, [2, 0, 1], 3))
    assert all(x.scratch.is_shared and x.scratch.is_resident for x in loops())
    assert all(x.scratch.shared_bytes > 64 * 1024 for x in loops())


@pytest.mark.parametrize("kind", [nn.LSTM, nn.LayerNormGRU])
@pytest.mark.parametrize("hidden", [32, 100, 150, 256, 300, 512, 1024, 1400])
def test_full_sizes_on_a_card(kind, hidden, rng, on_a_card):
    x = floats(rng, rng.integers(0, 12, 700).tolist(), 16)
    assert_same_on_gpu(call, kind(16, hidden, rng=0), x, tolerance=2e-3)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "block",
    [
        lambda: nn.Mamba(16, rng=0),
        lambda: nn.Mamba2(16, head_dim=8, state_size=8, rng=0),
        lambda: nn.GatedDeltaNet(16, 2, 8, rng=0),
    ],
)
def test_a_block_with_a_matrix_state(block, rng):
    assert_same_on_gpu(call, block(), floats(rng, [5, 0, 1], 16), tolerance=1e-3)


def test_a_nan_stays_in_its_sequence(rng):
    layer, x = LAYERS["LSTM"](), floats(rng, LENGTHS, 3)
    x.data[2] = np.nan
    expected = layer(x)
    assert np.isnan(expected[0].data).any(axis=1).sum() == 3
    assert_trees_close(moved(layer.to("cuda")(x.to("cuda")), "cpu"), expected, 1e-5)


@pytest.mark.thorough
def test_a_step_that_mixes_every_kind_of_instruction(rng, loops):
    @lt.cell
    def cell(p, x, h, context):
        values = [context[0], x, h]
        for at, name in enumerate(["joined", "roll", "split", "constant", "scalar", "attend"]):
            values.append(MOVES[name](p, values[-1], values[at], context[1]))
        return (values[-1], lt.tanh(x @ p["w"]) @ p["wide"], x @ p["w"]), lt.tanh(values[-1])

    def run(p, x, h, context):
        return cell(p, x, h, context=context)

    p = {"w": dense(rng, 3, 3), "wide": dense(rng, 3, 6), "b": dense(rng, 3), "k": dense(rng)}
    context = dense(rng, 3, 3), floats(rng, [2, 4, 0], 3)
    assert_same_on_gpu(run, p, floats(rng, [2, 1, 3], 3), dense(rng, 3, 3), context)
    assert len(loops()) == 2


@pytest.mark.parametrize("first", [0, *map(thorough, range(5, len(MATRIX_MOVES), 5))])
def test_generated_steps_on_matrices(first):
    moves = [(name, at, at + 1) for at, name in enumerate(MATRIX_MOVES)][first : first + 5]
    step, arguments = matrix_case(moves, (0, 1), (2, 3), [2, 0, 1])
    assert_same_on_gpu(lt.cell(step), *arguments, waits=2)


def test_a_matrix_state_is_replayed_for_the_gradient():
    step, arguments = matrix_case([("decay", 0, 2), ("outer", 0, 3)], (0, 1), (2, 8), [2, 1])
    assert_same_on_gpu(lt.cell(step), *arguments)
