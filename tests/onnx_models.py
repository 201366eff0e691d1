"""PyTorch models to export, and single recurrent nodes, for the ONNX tests."""

import warnings

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


class Tagger(torch.nn.Module):
    """Packs a padded batch of words, in any order of lengths."""

    def __init__(self, kind, width=5, hidden=6, **options):
        super().__init__()
        self.table = torch.nn.Embedding(11, width)
        self.rnn = getattr(torch.nn, kind)(width, hidden, batch_first=True, **options)
        self.out = torch.nn.Linear(hidden * (1 + self.rnn.bidirectional), 3)

    def forward(self, words, lengths):
        packed = pack_padded_sequence(self.table(words), lengths, True, enforce_sorted=False)
        y, state = self.rnn(packed)
        y = pad_packed_sequence(y, batch_first=True)[0]
        return self.out(y).log_softmax(-1), state[0] if isinstance(state, tuple) else state


class Classifier(torch.nn.Module):
    """Runs over the padding, and masks it afterwards."""

    def __init__(self, kind):
        super().__init__()
        self.table = torch.nn.Embedding(11, 5)
        self.rnn = getattr(torch.nn, kind)(5, 6, 2, batch_first=True, bidirectional=True)
        self.norm, self.out = torch.nn.LayerNorm(12), torch.nn.Linear(24, 3)

    def forward(self, words, lengths):
        y = self.norm(self.rnn(self.table(words))[0])
        real = torch.arange(words.shape[1])[None] < lengths[:, None]
        mean = (y * real.unsqueeze(-1)).sum(1) / lengths[:, None]
        return self.out(torch.cat([mean.relu(), y[:, -1].tanh()], 1)).softmax(-1)


class LastStep(torch.nn.Module):
    """Picks each sequence's last real step, in both of the usual ways."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(11, 6)

    def forward(self, words, lengths):
        y = self.table(words)
        indexed = y[torch.arange(words.shape[0]), lengths - 1]
        gathered = y.gather(1, (lengths - 1)[:, None, None].expand(-1, 1, 6))[:, 0]
        return torch.nn.functional.gelu(indexed), torch.nn.functional.silu(gathered)


DYNAMIC = torch.export.Dim.DYNAMIC
DYNAMO = {"dynamo": True, "dynamic_shapes": ({0: DYNAMIC, 1: DYNAMIC}, {0: DYNAMIC})}
EXPORTS = [
    (lambda: Tagger("LSTM", num_layers=2, bidirectional=True), {}),
    (lambda: Tagger("GRU"), {"opset_version": 11}),
    (lambda: Tagger("RNN", nonlinearity="relu"), {"do_constant_folding": False}),
    (lambda: Classifier("GRU"), {"opset_version": 14}),
    (lambda: Classifier("LSTM"), DYNAMO),
    (LastStep, {"opset_version": 14}),
    (LastStep, DYNAMO),
]


def words_and_lengths(lengths):
    words = np.random.default_rng(0).integers(11, size=(len(lengths), max(lengths)))
    return {"words": words, "lengths": np.array(lengths)}


def export(module, path, dynamo=False, **options):
    example = tuple(map(torch.from_numpy, words_and_lengths([4, 2, 3]).values()))
    if not dynamo:
        options["dynamic_axes"] = {"words": {0: "batch", 1: "time"}, "lengths": {0: "batch"}}
    with warnings.catch_warnings(action="ignore"):
        names = ["words", "lengths"]
        torch.onnx.export(
            module.eval(), example, path, input_names=names, dynamo=dynamo, verbose=False, **options
        )
    return path


def model_of(nodes, feeds, outputs, weights=None, opset=17):
    """A model whose inputs have the types of `feeds`, and axes of any size."""
    inputs = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(v.dtype), [None] * v.ndim)
        for n, v in feeds.items()
    ]
    stored = [numpy_helper.from_array(np.asarray(v), n) for n, v in (weights or {}).items()]
    results = [onnx.ValueInfoProto(name=name) for name in outputs]
    graph = helper.make_graph(nodes, "test", inputs, results, stored)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


def recurrent_model(kind, lengths=(4, 1, 6), peepholes=False, dtype=np.float32, **attributes):
    """One node with every input, and feeds for it."""
    rng, batch = np.random.default_rng(0), len(lengths)
    count, rows = 1 + (attributes.get("direction") == "bidirectional"), GATES[kind] * 5

    def noise(*shape):
        return rng.normal(0, 0.6, shape).astype(dtype)

    states = ["h", "c"] if kind == "LSTM" else ["h"]
    feeds = {"x": noise(7, batch, 3), "lengths": np.array(lengths, np.int32)}
    feeds |= {name: noise(count, batch, 5) for name in states}
    weights = {"W": noise(count, rows, 3), "R": noise(count, rows, 5), "B": noise(count, 2 * rows)}
    weights |= {"P": noise(count, 15)} if peepholes else {}
    inputs = ["x", "W", "R", "B", "lengths", *states, *["P"][:peepholes]]
    outputs = ["y", *(f"last_{name}" for name in states)]
    node = helper.make_node(kind, inputs, outputs, "rnn", hidden_size=5, **attributes)
    return model_of([node], feeds, outputs, weights), feeds


def onnx_runtime(model, feeds):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(source, options).run(None, feeds)
