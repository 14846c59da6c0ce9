"""Reads the pickle in which torch lists a checkpoint's tensors, and runs nothing that it asks for."""

import pickle
from pathlib import Path
from typing import Any

from pretrain.common.errors import UserError

TENSOR_INDEX = ".metadata"
# All that torch's writer puts there. Each only holds data.
ALLOWED = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", "float32", "float64", "int32", "int64"},
    "pathlib": {"PosixPath"},
}


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return self.allowed(module, name)

    def allowed(self, module: str, name: str) -> Any:
        return super().find_class(module, name)


class _Anything:
    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _WithoutTorch(_DataOnly):
    def allowed(self, module: str, name: str) -> Any:
        return _Anything


def read_tensor_index(folder: Path) -> Any:
    """torch's `Metadata`."""
    try:
        return _load(folder, _DataOnly)
    except UserError as error:
        raise UserError(f"The checkpoint {folder} is damaged: {error}.") from None


def why_unreadable(folder: Path) -> str | None:
    try:
        _load(folder, _WithoutTorch)
    except UserError as error:
        return str(error)
    return None


def _load(folder: Path, unpickler: type[_DataOnly]) -> Any:
    with (folder / TENSOR_INDEX).open("rb") as file:
        try:
            return unpickler(file).load()
        except OSError:
            raise
        except Exception as error:  # a broken pickle may raise nearly anything
            raise UserError(f"{TENSOR_INDEX} is not a list of tensors ({error})") from None
