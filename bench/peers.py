"""PyTorch and ONNX Runtime at their best: packed, padded, and sorted into four padded buckets."""

import tempfile

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.testing import assert_allclose
from onnx import TensorProto, helper, numpy_helper
from torch.nn.utils.rnn import pack_sequence

import lodtensor as lt

ONNX_GATES = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2]}


def twins(kind, width, hidden, **options):
    torch.manual_seed(0)
    theirs = getattr(torch.nn, kind)(width, hidden, **options)
    return getattr(lt.nn, kind).from_state_dict(theirs.state_dict()), theirs


def batchings(x):
    """Ways to pad a ragged batch: by name, a list of (time-major array, lengths)."""
    lengths = x.lengths()
    groups = {"padded": [np.arange(len(x))]}
    if len(set(lengths)) > 1:
        groups["buckets"] = np.array_split(np.argsort(lengths), min(4, len(x)))
    return {
        name: [(x[group].to_padded().swapaxes(0, 1).copy(), lengths[group]) for group in parts]
        for name, parts in groups.items()
    }


def torch_inputs(x):
    """By name, the inputs of as many calls as it takes."""
    inputs = {name: [torch.tensor(a) for a, _ in parts] for name, parts in batchings(x).items()}
    if len(inputs) > 1:
        rows = [torch.tensor(each) for each in x.to_sequences()]
        inputs["packed"] = [pack_sequence(rows, enforce_sorted=False)]
    return inputs


def onnx_model(module, inputs):
    """One recurrent node with the module's weights. `inputs` names the optional ones it takes."""
    kind = type(module).__name__

    def reordered(name):
        gates = np.split(getattr(module, name).detach().numpy(), len(ONNX_GATES[kind]))
        return np.concatenate([gates[at] for at in ONNX_GATES[kind]])[None]

    weights = {"W": reordered("weight_ih_l0"), "R": reordered("weight_hh_l0")}
    weights["B"] = np.hstack([reordered("bias_ih_l0"), reordered("bias_hh_l0")])
    states = ["h", "c"] if kind == "LSTM" else ["h"]
    names = ["x", *weights, *(name if name in inputs else "" for name in ["lengths", *states])]
    outputs = ["y", *(f"last_{name}" for name in states)]
    options = {"linear_before_reset": 1} if kind == "GRU" else {}
    node = helper.make_node(kind, names, outputs, hidden_size=module.hidden_size, **options)

    def declared(name):
        dtype = TensorProto.INT32 if name == "lengths" else TensorProto.FLOAT
        return helper.make_tensor_value_info(name, dtype, None)

    graph = helper.make_graph(
        [node],
        kind,
        [declared(name) for name in ["x", *inputs]],
        [declared(name) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def onnx_int8(model, **options):
    """A model after ONNX Runtime's dynamic quantisation."""
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, f"{folder}/float.onnx")
        quantize_dynamic(f"{folder}/float.onnx", f"{folder}/int8.onnx", **options)
        return onnx.load(f"{folder}/int8.onnx")


def onnx_session(model, threads):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model.SerializeToString(), settings)


def forward_peers(ours, theirs, x, threads):
    """Every peer's forward pass over x, once its answer is seen to agree with ours."""
    session, peers = onnx_session(onnx_model(theirs, ["lengths"]), threads), {}
    for name, parts in batchings(x).items():
        feeds = [{"x": a, "lengths": lengths.astype(np.int32)} for a, lengths in parts]
        peers[f"ONNX Runtime, {name}"] = lambda feeds=feeds: [session.run(None, f) for f in feeds]
    for name, inputs in torch_inputs(x).items():
        peers[f"PyTorch, {name}"] = torch.inference_mode()(lambda i=inputs: [*map(theirs, i)])
    expected = ours(x)[0][0].data
    assert_allclose(peers["PyTorch, padded"]()[0][0][: len(expected), 0], expected, atol=1e-4)
    assert_allclose(
        peers["ONNX Runtime, padded"]()[0][0][: len(expected), 0, 0], expected, atol=1e-4
    )
    return peers


def training_peers(theirs, x):
    """PyTorch's forward and backward pass for the sum of the outputs, input gradient included."""

    def run(inputs):
        is_packed = not isinstance(inputs[0], torch.Tensor)
        leaves = [(each.data if is_packed else each).requires_grad_() for each in inputs]

        def step():
            outputs = [theirs(each)[0] for each in inputs]
            loss = sum((y.data if is_packed else y).sum() for y in outputs)
            return torch.autograd.grad(loss, [*theirs.parameters(), *leaves])

        return step

    return {f"PyTorch, {name}": run(inputs) for name, inputs in torch_inputs(x).items()}


def flops(layer, rows):
    """Of the products on real rows."""
    return 2 * rows * sum(w.size for w in layer.state_dict().values() if w.ndim == 2)
