"""Reading weight files without executing code from them."""

import pickle
import zipfile
from typing import Any

import torch

from da_det.errors import SetupError

_ALLOWED_GLOBALS = {
    "collections.OrderedDict",
    "numpy.ndarray",
    "numpy.dtype",
    "_codecs.encode",  # Pickle protocol 2 stores bytes with this and the next.
    "__builtin__.bytes",
    *(
        f"numpy.{core}.{name}"
        for core in ("core", "_core")
        for name in ("multiarray._reconstruct", "multiarray.scalar", "numeric._frombuffer")
    ),
}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"It refers to {module}.{name}, which is not allowed.")
        return super().find_class(module, name)


def read_weights_file(path: str) -> dict[str, Any]:
    """Return the arrays and plain values in the `.pkl` or PyTorch file `path`, memory-mapped."""
    try:
        if path.endswith(".pkl"):
            with open(path, "rb") as file:
                content = _ArrayUnpickler(file, encoding="latin1").load()
        else:
            content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return dict(content.items())
    except Exception as error:  # A damaged pickle can raise any exception.
        raise SetupError(
            f"Cannot read {path} as weights. It is truncated, is not a checkpoint, or holds "
            f"objects other than tensors and plain values. ({error})"
        ) from error
