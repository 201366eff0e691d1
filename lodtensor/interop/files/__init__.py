"""Our own files: one safetensors file each, with no pickle and no code. See docs/files.md."""

from lodtensor.interop.files.exports import export, load_export
from lodtensor.interop.files.trees import load, save
