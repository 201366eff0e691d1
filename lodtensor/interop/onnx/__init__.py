"""ONNX models, translated to our ops and cells. The `onnx` library is imported on first use."""

from lodtensor.interop.onnx.layers import layer_from_onnx
from lodtensor.interop.onnx.network import load
