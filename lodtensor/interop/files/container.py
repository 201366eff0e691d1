"""The safetensors file: named arrays, and a JSON description with a format version."""

import contextlib
import json
import os
import secrets
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from lodtensor.core.parameter import Parameter
from lodtensor.core.quantized import Quantized
from lodtensor.core.tensor import LoDTensor, TensorLike, as_array, as_tensor
from lodtensor.interop.extras import require
from lodtensor.jit.arrays import Array

VERSION = 2
READERS = {"tree": "lt.load", "model": "lt.load_model"}
PathLike = str | os.PathLike[str]
Json: TypeAlias = Any  # as docs/files.md describes it, or else the file is damaged


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A draft to write, which takes the place of `path` only once it is whole."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {target.parent}.")
    draft = target.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        draft.touch(exist_ok=False)
        mode = (target if target.exists() else draft).stat().st_mode
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _checksum(metadata: dict[str, str], arrays: dict[str, Array]) -> str:
    texts = sorted(each for each in metadata.items() if each[0] != "checksum")
    outlines = [(key, arrays[key].dtype.name, arrays[key].shape) for key in sorted(arrays)]
    total = zlib.crc32(json.dumps([texts, outlines]).encode())
    for key in sorted(arrays):
        total = zlib.crc32(np.ascontiguousarray(arrays[key]).data, total)
    return f"{total:08x}"


class Writer:
    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self._parameters: dict[LoDTensor, dict[str, Json]] = {}

    def add(self, name: str, value: TensorLike) -> dict[str, Json]:
        """Store a tensor, and return its description. A parameter is stored once."""
        if isinstance(value, np.ndarray) and hasattr(value, "mask"):
            raise TypeError(
                f"{name or 'The value'} is a masked array, and a file would lose its mask. Store "
                "its .data and its .mask as two arrays, or its .filled()."
            )
        tensor = as_tensor(value)
        if tensor in self._parameters:
            return self._parameters[tensor]
        key = f"{len(self.arrays)}:{name}"
        self.arrays[key] = np.asarray(tensor.data, order="C")
        self.arrays |= {f"{key}:lod{depth}": offsets for depth, offsets in enumerate(tensor.lod)}
        kind = "parameter" if tensor.is_parameter else "tensor" if tensor is value else "array"
        description = {"type": kind, "key": key, "levels": tensor.levels}
        if isinstance(tensor, Quantized):
            description["int8_axes"] = tensor.axes
            if stored := tensor.stored():
                self.arrays[key], self.arrays[f"{key}:scales"] = stored
        if tensor.is_parameter:
            self._parameters[tensor] = description
        return description

    def write(self, path: PathLike, kind: str, content: Json) -> None:
        metadata = {"format": "lodtensor", "version": str(VERSION), "kind": kind}
        metadata["content"] = json.dumps(content)
        metadata["checksum"] = _checksum(metadata, self.arrays)
        with replacing(path) as draft:
            require("safetensors.numpy", "files").save_file(self.arrays, draft, metadata)


class Reader:
    def __init__(self, path: PathLike, kind: str) -> None:
        safetensors = require("safetensors", "files")
        self.path = path
        if os.path.isdir(path):
            raise IsADirectoryError(f"{path} is a folder, but must be a safetensors file.")
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                self._check(metadata, kind)
                self.arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        except (safetensors.SafetensorError, TypeError) as error:
            raise ValueError(
                f"{path} is truncated, or is not a safetensors file: {error}"
            ) from None
        self.version = int(metadata["version"])
        if self.version > 1 and metadata.get("checksum") != _checksum(metadata, self.arrays):
            raise ValueError(
                f"{path} is damaged: it does not match its checksum. Restore it from another copy."
            )
        with self.blaming_the_file():
            self.content = json.loads(metadata["content"])
        self._parameters: dict[str, Parameter] = {}

    def _check(self, metadata: dict[str, str], kind: str) -> None:
        if metadata.get("format") != "lodtensor":
            raise ValueError(
                f"{self.path} was not written by lodtensor. For plain weights, use "
                "safetensors.numpy.load_file and a layer's from_state_dict."
            )
        if metadata.get("version") not in [str(each + 1) for each in range(VERSION)]:
            raise ValueError(
                f"{self.path} has format version {metadata.get('version')}, but this lodtensor "
                f"reads only up to {VERSION}. Upgrade it."
            )
        if (found := metadata.get("kind", "")) != kind:
            raise ValueError(f"{self.path} holds a {found}; open it with {READERS.get(found)}.")

    @contextlib.contextmanager
    def blaming_the_file(self) -> Iterator[None]:
        """A description that is not as the format says fails in many ways; name the file in all."""
        try:
            yield
        except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError) as error:
            raise ValueError(f"{self.path} is damaged: {error!r}") from error
        except ValueError as error:
            raise ValueError(f"Cannot load {self.path}: {error}") from error

    def tensor(self, description: dict[str, Json]) -> LoDTensor | Array:
        key, kind = description["key"], description["type"]
        data = self.arrays[key]
        if kind == "parameter":
            if key not in self._parameters:
                loaded = self._parameters[key] = self._parameter(description)
                loaded.loaded_at = loaded.version
            return self._parameters[key]
        lod = [self.arrays[f"{key}:lod{depth}"] for depth in range(description["levels"])]
        return data if kind == "array" else LoDTensor(data, lod)

    def _parameter(self, description: dict[str, Json]) -> Parameter:
        data = self.arrays[key := description["key"]]
        if "int8_axes" not in description:
            return Parameter.owning(np.asarray(as_array(data).data.toreadonly()))
        if (axes := description["int8_axes"]) is None:
            return Quantized(data, None)
        return Quantized(data * self.arrays[f"{key}:scales"], tuple(axes))
