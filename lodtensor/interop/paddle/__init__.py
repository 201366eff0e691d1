"""PaddlePaddle's ops, inference models and serialized tensors, with no Paddle installed."""

from lodtensor.interop.paddle import decoding, dense, recurrent, sequence
from lodtensor.interop.paddle.files import is_model, load
from lodtensor.interop.paddle.records import deserialize, serialize
from lodtensor.interop.paddle.vocabulary import call

__all__ = ["call", "deserialize", "is_model", "load", "serialize"]
