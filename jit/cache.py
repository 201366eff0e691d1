"""Compile once: machine code kept on disk, private to the user.

numba's own cache misses edits in other files, cannot hold generated code or closures, and
shares an index between processes. Here every compiled signature is one checksummed file, written
atomically, in a folder named after all the kernel sources.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import tempfile
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import llvmlite
import numba
from llvmlite import ir
from numba.core import caching, ccallback, compiler, serialize, sigutils
from numba.core.codegen import Codegen
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import register_jitable

from lodtensor.jit.fingerprint import digest as digest
from lodtensor.jit.fingerprint import fingerprint
from lodtensor.jit.foreign import Context, Native, NumbaType, Signature
from lodtensor.jit.interrupts import uninterrupted

Function = TypeVar("Function", bound=Callable[..., object])
Code: TypeAlias = Any  # numba's own form of a compiled function, library or GPU kernel
State: TypeAlias = Any  # what is pickled of that

# Kernels allocate nothing, so they need no reference counts.
OPTIONS = {"error_model": "numpy", "_nrt": False}
CHECKSUM_BYTES = hashlib.sha256().digest_size

if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would wait for that thread for ever.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


def root_folder() -> Path:
    if chosen := os.environ.get("LODTENSOR_CACHE_DIR"):
        return Path(chosen)
    shared = numba.config.CACHE_DIR or os.environ.get("XDG_CACHE_HOME")
    return Path(shared or Path.home() / ".cache") / "lodtensor"


@functools.cache
def folder() -> Path | None:
    """Where this build keeps its code, or None if there is no safe place for it."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    build = digest(repr((sources, numba.__version__, llvmlite.__version__, sys.version)))
    try:
        path = root_folder() / build
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
    except (OSError, RuntimeError):  # RuntimeError: the user has no home folder
        return None
    # The files are code that we run, so nobody else may be able to replace them.
    if os.name == "posix" and (status.st_uid not in (0, os.getuid()) or status.st_mode & 0o022):
        return None
    return path


class DiskCache(caching.NullCache):  # type: ignore[misc]
    """The cache of one function. Its name must differ whenever its code does."""

    def __init__(self, name: str) -> None:
        self.name = name

    def target(self, codegen: Codegen) -> object:
        """What tells apart the machines that the code runs on."""
        return codegen.magic_tuple()

    def reduce(self, result: Code) -> State:
        """What to store of a compiled function, or None if it cannot outlive this process."""
        return None if result.library.has_dynamic_globals else result._reduce()

    def rebuild(self, context: Context, state: State) -> Code:
        return compiler.CompileResult._rebuild(context, *state)

    def file(self, signature: Signature, codegen: Codegen) -> Path | None:
        settings = numba.config.BOUNDSCHECK, int(numba.config.OPT)
        key = digest(repr((self.name, str(signature), self.target(codegen), settings)))
        return (place := folder()) and place / f"{key}.bin"

    def load_overload(self, signature: Signature, context: Context) -> Code | None:
        path = self.file(signature, context.codegen())
        try:
            stored = path.read_bytes() if path else b""
        except OSError:
            return None
        checksum, payload = stored[:CHECKSUM_BYTES], stored[CHECKSUM_BYTES:]
        if checksum != hashlib.sha256(payload).digest():
            return None
        return self.rebuild(context, pickle.loads(payload))

    def save_overload(self, signature: Signature, result: Code) -> None:
        path = self.file(signature, result.codegen)
        if path is None or (state := self.reduce(result)) is None:
            return
        payload = serialize.dumps(state)
        with contextlib.suppress(OSError):  # a full or read-only disk only costs a later compile
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
                draft.write(hashlib.sha256(payload).digest() + payload)
            os.replace(draft.name, path)


helpers: set[Callable[..., object]] = set()


def helper(function: Function) -> Function:
    """Make a plain function callable from kernels, which inline it."""
    register_jitable(forceinline=True, **OPTIONS)(function)
    helpers.add(function)
    return function


def _named_by_content(function: Callable[..., object]) -> Callable[..., object]:
    """A copy whose name is its own, since names key both the cache and the linker's symbols."""
    copy = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__qualname__ = f"{function.__qualname__}_{fingerprint(function)}"
    return copy


@uninterrupted()
def compile_entry(
    function: Callable[..., object], *argument_types: NumbaType, releases_gil: bool = True
) -> Native:
    """Compile a function that Python calls. It trusts its arguments' types."""
    function = _named_by_content(function)
    dispatcher = numba.njit(nogil=releases_gil, no_cfunc_wrapper=True, **OPTIONS)(function)
    dispatcher._cache = DiskCache(function.__qualname__)
    entry: Native = dispatcher.compile(argument_types)
    return entry


_callbacks: list[object] = []  # an address is valid only while its owner lives


@uninterrupted()
def compile_address(function: Callable[..., object], words: int) -> int:
    """Compile a function of `words` int64 arguments that kernels call by its address."""
    signature = sigutils.normalize_signature(numba.void(*[numba.int64] * words))
    function = _named_by_content(function)
    callback = ccallback.CFunc(function, signature, locals={}, options=OPTIONS)
    callback._cache = DiskCache(function.__qualname__)
    callback.compile()
    _callbacks.append(callback)
    return int(callback.address)


class LibraryCache(DiskCache):
    def reduce(self, library: Code) -> State:
        return library.serialize_using_object_code()

    def rebuild(self, context: Context, state: State) -> Code:
        return context.codegen().unserialize_library(state)


@uninterrupted()
def compile_ir(description: str, define: Callable[[ir.Module, str], None]) -> int:
    """The address of the function that `define(module, name)` writes, as the description says."""
    name = f"stage_{digest(description)}"
    with global_compiler_lock:
        context, disk = cpu_target.target_context, LibraryCache(name)
        if (library := disk.load_overload("", context)) is None:
            library = context.codegen().create_library(name)
            library.enable_object_caching()
            define(module := library.create_ir_module(name), name)
            library.add_ir_module(module)
            library.finalize()
            disk.save_overload("", library)
        _callbacks.append(library)
        return int(library.get_pointer_to_function(name))
