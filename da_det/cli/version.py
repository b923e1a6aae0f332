"""The text of `da-det --version`."""

import platform
from importlib.metadata import PackageNotFoundError, version

_DISTRIBUTIONS = ("da_det", "detectron2", "torch", "torchvision")


def describe_installation() -> str:
    """Return one line for each main library's version, and one for the default device."""
    lines = []
    for name in _DISTRIBUTIONS:
        try:
            lines.append(f"{name} {version(name)}")
        except PackageNotFoundError:
            lines.append(f"{name} is not installed as a package")
    lines.append(f"Python {platform.python_version()}")
    lines.append(f"Device: {_describe_device()}")
    return "\n".join(lines)


def _describe_device() -> str:
    try:
        import torch
    except ModuleNotFoundError:
        return "unknown without PyTorch"
    if torch.cuda.is_available():
        names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
        return f"cuda ({', '.join(names)}; CUDA {torch.version.cuda})"
    if torch.version.cuda:
        return f"cpu (PyTorch is built for CUDA {torch.version.cuda}, but finds no GPU)"
    return "cpu (PyTorch is built without CUDA)"
