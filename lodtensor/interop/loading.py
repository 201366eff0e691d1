"""Opening a model in any of the formats we read."""

import zipfile
from pathlib import Path

from lodtensor.interop.files import load_export
from lodtensor.interop.files.container import PathLike
from lodtensor.interop.model import Model

TORCH_PICKLE = b"\x80\x02\x8a\nl\xfc"  # how PyTorch's files began before they were archives


def load_model(path: PathLike) -> Model:
    """Open a file from `export`, an `.onnx` file, or a Paddle inference model.

    `model.run(feeds)` returns the outputs in order, and `fetch=[names]` picks other variables.
    """
    # These readers are imported only here, to keep them out of every script's start-up.
    path = Path(path)
    if path.suffix.lower() == ".onnx":
        from lodtensor.interop import onnx

        return onnx.load(path)
    from lodtensor.interop import paddle

    if paddle.is_model(path):
        return paddle.load(path)
    if not path.is_file():
        found = "holds no __model__ or .pdmodel file" if path.is_dir() else "does not exist"
        raise FileNotFoundError(f"load_model: {path} {found}.")
    _refuse_foreign(path)
    return load_export(path)


def _refuse_foreign(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] == b"{" and not any(start[4:8]):  # safetensors, whose header may have any length
        return
    if start.startswith(b"PK") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            members = {Path(name).name for name in archive.namelist()}
        is_torch, is_keras = "data.pkl" in members, "model.weights.h5" in members
    else:
        is_torch, is_keras = start.startswith(TORCH_PICKLE), start.startswith(b"\x89HDF")
    if is_torch:
        raise ValueError(
            f"load_model: {path} is a PyTorch file, which holds pickled code. Export it with "
            "torch.onnx.export, or give its weights to a layer's from_state_dict."
        )
    if is_keras:
        raise ValueError(
            f"load_model: {path} is a Keras or HDF5 file. Export the model with "
            'model.export("model.onnx", format="onnx").'
        )
