"""Serialized LoDTensors, as in Paddle's parameter files: records end to end, with no names."""

import math
import struct
from collections.abc import Iterable

import numpy as np

from lodtensor.core.tensor import LoDTensor, TensorLike, as_tensor
from lodtensor.interop.paddle.layout import DTYPE_NAMES, dtype_of
from lodtensor.interop.paddle.messages import message_class, parse

VERSION = struct.pack("<I", 0)
DTYPE_CODES = {name: code for code, name in DTYPE_NAMES.items()}
MOST_AXES = 32


class _Reader:
    """Hands out a buffer piece by piece, so that no claimed size is trusted."""

    def __init__(self, content: bytes) -> None:
        self.rest = memoryview(content).cast("B")

    def take(self, size: int, what: str) -> memoryview:
        if not 0 <= size <= len(self.rest):
            raise ValueError(
                f"{what} needs {size} bytes, but {len(self.rest)} are left. "
                "The file is truncated or corrupt."
            )
        piece, self.rest = self.rest[:size], self.rest[size:]
        return piece

    def number(self, layout: str, what: str) -> int:
        return int(struct.unpack(layout, self.take(struct.calcsize(layout), what))[0])

    def skip_version(self) -> None:
        if version := self.number("<I", "the version"):
            raise ValueError(f"the version is {version}, but a serialized LoDTensor's is 0.")

    def tensor(self) -> LoDTensor:
        self.skip_version()
        lod = []
        for _ in range(self.number("<Q", "the number of LoD levels")):
            size = self.number("<Q", "the size of a LoD level")
            if not size or size % 8:
                raise ValueError(f"a LoD level has {size} bytes, but needs whole 8-byte offsets.")
            lod.append(np.frombuffer(self.take(size, "a LoD level"), "<i8"))
        self.skip_version()
        size = self.number("<i", "the size of the description")
        description = parse("TensorDesc", bytes(self.take(size, "the description")))
        dtype, shape = dtype_of(description.data_type), list(description.dims)
        if len(shape) > MOST_AXES or min(shape, default=0) < 0:
            raise ValueError(f"{shape[: MOST_AXES + 1]} is not a possible shape.")
        raw = self.take(math.prod(shape) * dtype.itemsize, f"{dtype} data of shape {shape}")
        stored = np.uint8 if dtype.kind == "b" else dtype.newbyteorder("<")
        return LoDTensor(np.frombuffer(raw, stored).reshape(shape).astype(dtype), lod)


def deserialize(content: bytes) -> list[LoDTensor]:
    """Copies of all the tensors in the bytes of a parameter file, with their LoDs.

    >>> deserialize(serialize([lt.LoDTensor.from_sequences([[1, 2], [3]])]))[0].lod
    (array([0, 2, 3]),)
    """
    reader, tensors = _Reader(content), list[LoDTensor]()
    while reader.rest:
        try:
            tensors.append(reader.tensor())
        except ValueError as error:
            raise ValueError(f"Serialized tensor {len(tensors)}: {error}") from error
    return tensors


def serialize(tensors: Iterable[TensorLike]) -> bytes:
    """The bytes that Paddle's `save_combine` writes for a list of tensors or arrays."""
    if isinstance(tensors, LoDTensor | np.ndarray):
        raise TypeError("serialize takes a list of tensors; write serialize([x]).")
    pieces: list[bytes] = []
    for tensor in map(as_tensor, tensors):
        data, code = tensor.data, DTYPE_CODES.get(tensor.dtype.name)
        if code is None:
            raise TypeError(f"Paddle cannot store {data.dtype}, only {list(DTYPE_CODES)}.")
        pieces += VERSION, struct.pack("<Q", tensor.levels)
        for offsets in tensor.lod:
            pieces += struct.pack("<Q", offsets.nbytes), offsets.astype("<i8").tobytes()
        description = message_class("TensorDesc")(data_type=code, dims=data.shape)
        pieces += VERSION, struct.pack("<i", description.ByteSize())
        pieces.append(description.SerializeToString())
        pieces.append(data.astype(data.dtype.newbyteorder("<"), copy=False).tobytes())
    return b"".join(pieces)
