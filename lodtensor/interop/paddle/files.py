"""Finding and reading the files of an inference model."""

import os
from pathlib import Path

from lodtensor.core.parameter import Parameter
from lodtensor.core.shapes import shapes_agree
from lodtensor.core.tensor import LoDTensor, Spec
from lodtensor.interop.locations import permitted
from lodtensor.interop.model import Model
from lodtensor.interop.paddle.layout import show
from lodtensor.interop.paddle.program import read_program
from lodtensor.interop.paddle.records import deserialize


def _programs(path: Path) -> list[Path]:
    """The program files that a path may stand for."""
    if path.is_file() and (path.name == "__model__" or path.suffix == ".pdmodel"):
        return [path]
    if (prefixed := Path(f"{path}.pdmodel")).is_file():
        return [prefixed]
    for folder in filter(Path.is_dir, (path, path / "model")):
        candidates = folder / "__model__", *sorted(folder.glob("*.pdmodel"))
        if found := list(filter(Path.is_file, candidates)):
            return found
    return []


def is_model(path: str | os.PathLike[str]) -> bool:
    """Whether a path names an inference model as `load` takes it. No file is read."""
    return bool(_programs(Path(path)))


def load(path: str | os.PathLike[str]) -> Model:
    """Read an inference model from its folder, its program file or its `.pdmodel` prefix.

    The program is `NAME.pdmodel` beside `NAME.pdiparams`, or `__model__` beside `__params__` or
    beside one file for each parameter. A folder may also keep these in its subfolder `model`.
    A model that is damaged or not supported raises ValueError.
    """
    programs = _programs(Path(path))
    if not programs:
        raise FileNotFoundError(f"{path} is no Paddle model: it has no __model__ or .pdmodel file.")
    if len(programs) > 1:
        raise ValueError(f"{path} holds {[each.name for each in programs]}. Name one of them.")
    try:
        return _read_model(programs[0])
    except (IndexError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"Cannot load {programs[0]}: {error}") from error


def _read_model(program: Path) -> Model:
    network, declared = read_program(program.read_bytes())
    used = {*network.fetches, *(name for op in network.operations for name in op.reads)}
    names = [name for name in declared if name in used]
    is_old = program.name == "__model__"
    combined = program.with_name("__params__") if is_old else program.with_suffix(".pdiparams")
    if declared and (combined.exists() or not is_old):
        stored = dict(zip(declared, _read_tensors(combined, len(declared)), strict=True))
    else:
        stored = {name: _read_tensors(_beside(program, name), 1)[0] for name in names}
    weights = {name: _parameter(name, stored.pop(name), declared[name]) for name in names}
    network.check_shapes(dict(weights))
    return Model(network, weights)


def _beside(program: Path, name: str) -> Path:
    """The file of a parameter, whose name comes from the model and may be anything."""
    is_plain = {"", ".", ".."}.isdisjoint(name.split("/")) and set("\\:\0").isdisjoint(name)
    if is_plain and permitted(program, name):
        return program.parent / name
    raise ValueError(f"the parameter {name!r} would be read from outside the model's folder.")


def _read_tensors(file: Path, count: int) -> list[LoDTensor]:
    if not os.path.isfile(file):
        raise ValueError(f"the parameter file {file.name!r} is missing.")
    try:
        tensors = deserialize(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"in {file.name!r}: {error}") from error
    if len(tensors) != count:
        raise ValueError(f"{file.name!r} holds {len(tensors)} tensors, but should hold {count}.")
    return tensors


def _parameter(name: str, stored: LoDTensor, declared: Spec) -> Parameter:
    if (
        stored.levels
        or stored.dtype != declared.dtype
        or not shapes_agree(stored.shape, declared.shape)
    ):
        raise ValueError(
            f"the parameter {name!r} is stored as {stored.dtype} {show(stored.shape)}, but the "
            f"program needs a dense {declared.dtype} {show(declared.shape)}."
        )
    if not stored.data.size:  # no bytes vouch for its other sizes
        raise ValueError(f"the parameter {name!r} is empty, with shape {show(stored.shape)}.")
    return Parameter.owning(stored.data)
