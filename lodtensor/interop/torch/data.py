"""To and from PyTorch's tensors, packed sequences and jagged tensors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from lodtensor.core import lod as lods
from lodtensor.core.lod import Offsets
from lodtensor.core.tensor import LoDTensor, as_array, wrap
from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array
from lodtensor.jit.sequence.packed import BAD_ORDER, BAD_SIZES, permutations

_ON_THE_HOST = nullcontext()
_SHARED_AS_THEY_ARE = torch.float32, torch.float64, torch.int64


def array_of(tensor: torch.Tensor) -> Array:
    """The values of a tensor, shared and without its history."""
    if tensor.is_cpu and tensor.dtype in _SHARED_AS_THEY_ARE:
        return tensor.numpy(force=True)
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(
            "lodtensor takes PyTorch tensors on CUDA or on the CPU only, but got one on "
            f"{tensor.device}. Move it with .cpu(), or use torch.nn's own layers on that device."
        )
    if tensor.dtype == torch.bfloat16:
        raise TypeError("NumPy has no bfloat16. Convert the tensor with .float().")
    return as_array(tensor.detach() if tensor.is_cuda else tensor.numpy(force=True))


def tensor_of(array: Array) -> torch.Tensor:
    """Shared, unless the array is read-only or runs backwards, which a tensor cannot express."""
    if type(array) is np.ndarray and array.flags.carray and array.base is None:
        return torch.from_numpy(array)
    runs_forwards = min(array.strides, default=0) >= 0
    if arrays.on_gpu(array):
        return _tensor_on_gpu(array if runs_forwards else array.copy())
    return torch.from_numpy(array if array.flags.writeable and runs_forwards else array.copy())


def _tensor_on_gpu(array: Array) -> torch.Tensor:
    """`record_stream` protects only a tensor with PyTorch's own storage, not one from DLPack."""
    storage = arrays.gpu().owner_of(array)
    if not isinstance(storage, torch.UntypedStorage):
        return torch.from_dlpack(array)
    offset = (arrays.gpu().address(array) - storage.data_ptr()) // array.itemsize
    strides = [step // array.itemsize for step in array.strides]
    tensor = torch.empty(0, dtype=getattr(torch, array.dtype.name), device=storage.device)
    return tensor.set_(storage, offset, array.shape, strides)


def torch_memory(device: torch.device) -> AbstractContextManager[None]:
    """A context in which new arrays on the GPU come from PyTorch's pool."""

    def allocate(size: int) -> tuple[int, torch.UntypedStorage]:
        storage = torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
        return storage.data_ptr(), storage

    context: AbstractContextManager[None] = arrays.gpu().using_memory(allocate)
    return context


@contextmanager
def _on_card(device: torch.device) -> Iterator[None]:
    stream = torch.cuda.current_stream(device).cuda_stream
    with arrays.gpu().using_stream(stream), torch_memory(device):
        yield


def torch_context(tensors: Iterable[object]) -> AbstractContextManager[None]:
    """A context in which work on these tensors uses PyTorch's current stream, and its memory."""
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
            return _on_card(tensor.device)
    return _ON_THE_HOST


def _counts_above(sizes: Offsets) -> Offsets:
    """For sizes in falling order, how many exceed 0, 1, 2... Lengths give batch sizes, and back."""
    return (-sizes).searchsorted(np.arange(0, -sizes.item(0), -1))


def _integers(tensor: torch.Tensor, what: str) -> Offsets:
    array = tensor.numpy(force=True)
    return array if array.dtype is lods.INT64 and array.ndim == 1 else lods.integers(array, what)


class Packing:
    """The permutation between a PackedSequence's rows, step by step, and a LoD's.

    The LoD lists the sequences as they were before sorting, so states need no permutation.
    """

    def __init__(self, packed: PackedSequence) -> None:
        self.indices, count = packed[1:], packed.data.shape[0]
        sizes = _integers(packed.batch_sizes, "batch_sizes")
        if packed.sorted_indices is None:
            order = np.arange(min(sizes.item(0), count) if sizes.size else 0)
        else:
            order = _integers(packed.sorted_indices, "sorted_indices")
        offsets, rows = np.zeros(order.size + 1, lods.INT64), np.empty((2, count), lods.INT64)
        permutations(1, sizes, order, offsets, rows)
        if (status := offsets.item(0)) == BAD_SIZES:
            raise ValueError(
                f"PackedSequence: batch_sizes is {sizes}, but must be positive, never rise, and "
                f"add up to the {count} rows of data."
            )
        if status == BAD_ORDER:
            raise ValueError(
                f"PackedSequence: sorted_indices is {order}, but must name each of the "
                f"{sizes[0]} sequences once."
            )
        self.lod, self.packed_rows, self.lod_rows = (lods.frozen(offsets),), rows[0], rows[1]

    def around(self, rows: torch.Tensor) -> PackedSequence:
        """Other rows, packed alike. The indices have passed the constructor's checks."""
        return tuple.__new__(PackedSequence, (rows, *self.indices))

    def unpack(self, rows: Array) -> LoDTensor:
        return wrap(arrays.take_rows(rows, self.packed_rows), self.lod)

    def pack(self, rows: Array) -> Array:
        return arrays.take_rows(rows, self.lod_rows)


def from_packed(x: PackedSequence) -> LoDTensor:
    """Copy a PackedSequence. The sequences are in the order that they had before packing.

    >>> from_packed(torch.nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(1)])).lengths()
    array([3, 1])
    """
    if not isinstance(x, PackedSequence):
        raise TypeError(f"from_packed: x is a {type(x).__name__}, but must be a PackedSequence.")
    return Packing(x).unpack(array_of(x.data))


def to_packed(x: LoDTensor) -> PackedSequence:
    """Copy a batch with one level into a PackedSequence, which can hold no empty sequence."""
    _require_one_level(x, "to_packed")
    lengths = x.lengths()
    if not (lengths.size and lengths.all()):
        found = f"sequence {lengths.argmin()}" if lengths.size else "the batch"
        raise ValueError(
            f"to_packed: {found} is empty, which a PackedSequence cannot express. "
            "Use to_jagged, or pick x[x.lengths() > 0]."
        )
    order = np.argsort(-lengths, kind="stable")
    indices = tensor_of(_counts_above(lengths[order])), tensor_of(arrays.beside(x.data, order))
    packed = PackedSequence(torch.empty(len(x.data), 0), *indices)
    return PackedSequence(tensor_of(Packing(packed).pack(x.data)), *packed[1:])


def from_jagged(x: torch.Tensor) -> LoDTensor:
    """A nested tensor of layout `torch.jagged`. Its values are shared, unless they have gaps."""
    if not (isinstance(x, torch.Tensor) and x.layout == torch.jagged):
        found = f"has layout {x.layout}" if isinstance(x, torch.Tensor) else "is no tensor"
        raise TypeError(f"from_jagged: x {found}, but must be nested with layout=torch.jagged.")
    if not isinstance(x.shape[1], torch.SymInt):
        raise ValueError(
            f"from_jagged: x has shape {tuple(x.shape)}, but must be ragged in axis 1. "
            "Transpose it first."
        )
    if x.lengths() is not None:
        x = x.contiguous()
    values, offsets = array_of(x.values()), arrays.to_host(array_of(x.offsets()))
    return LoDTensor(values[offsets[0] : offsets[-1]], [offsets - offsets[0]])


def to_jagged(x: LoDTensor) -> torch.Tensor:
    """A batch with one level as a nested tensor of layout `torch.jagged` that shares its rows."""
    _require_one_level(x, "to_jagged")
    lengths = x.lengths()
    return torch.nested.nested_tensor_from_jagged(
        tensor_of(x.data),
        tensor_of(arrays.beside(x.data, x.lod[0])),
        min_seqlen=int(lengths.min()) if len(lengths) else 0,
        max_seqlen=int(lengths.max(initial=0)),
    )


def _require_one_level(x: LoDTensor, who: str) -> None:
    if not isinstance(x, LoDTensor):
        raise TypeError(f"{who}: x is a {type(x).__name__}, but must be a LoDTensor.")
    if x.levels != 1:
        raise ValueError(
            f"{who}: x has shape {x.shape}, but needs exactly one level of sequences. "
            "Choose one with lt.lod_reset."
        )
