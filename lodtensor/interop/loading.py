"""Opening a model in any of the formats we read."""

from pathlib import Path

from lodtensor.interop.files import load_export
from lodtensor.interop.files.container import PathLike
from lodtensor.interop.model import Model


def load_model(path: PathLike) -> Model:
    """Open a file from `export`, an `.onnx` file, or a Paddle inference model.

    `model.run(feeds)` returns the outputs in order, and `fetch=[names]` picks other variables.
    """
    # These readers are imported only here, to keep them out of every script's start-up.
    from lodtensor.interop import onnx, paddle

    path = Path(path)
    if path.suffix.lower() == ".onnx":
        return onnx.load(path)
    if paddle.is_model(path):
        return paddle.load(path)
    if not path.is_file():
        found = "holds no __model__ or .pdmodel file" if path.is_dir() else "does not exist"
        raise FileNotFoundError(f"load_model: {path} {found}.")
    return load_export(path)
