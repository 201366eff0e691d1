"""Models in ONNX's text format, each with ONNX Runtime's session."""

import onnx
import onnxruntime
from onnx import numpy_helper, parser

from lodtensor.interop.onnx import load


def session_of(proto):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


def parsed(text, **stored):
    proto = parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    proto.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in stored.items())
    return proto


def opened(source, **stored):
    """From text and initializers, or from a path."""
    proto = parsed(source, **stored) if isinstance(source, str) else onnx.load(source)
    return load(proto), session_of(proto)


def runs_as(explanation):
    return explanation.partition("Runs as: ")[2].splitlines()[0]


def is_native(explanation):
    return runs_as(explanation).count("native") == 1 and "Python" not in runs_as(explanation)
