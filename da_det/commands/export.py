"""`da-det export`: a trained model as the files of its own library, or as ONNX."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from da_det.errors import SetupError
from da_det.models.builder import load_detector
from da_det.models.class_names import get_display_class_names
from da_det.models.model_spec import ModelSpec, resolve_model
from da_det.reporting.model_files import get_model_file_names, write_model
from da_det.reporting.onnx_export import export_onnx
from da_det.utils.files import write_file
from da_det.utils.output_guard import guard_output_directory, guard_output_file
from da_det.utils.paths import PathLike

_FORMATS = ("detectron2", "onnx")
# It matches the suffix of m.engine, but not those of directory names such as model.v2 and v1.5.
_FILE_SUFFIX = re.compile(r"\.(?!v\d)[a-z][a-z0-9]*")


def export(
    model: PathLike | None = None,
    *,
    output: PathLike,
    format: str | None = None,
    image: PathLike | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Write a model for deployment. No existing file is replaced.

    Args:
        model: a run directory, a checkpoint in one, or a model that a detector family opens.
        output: a directory, or a file that ends in .onnx.
        format: "detectron2" or "onnx". By default, the suffix of `output` decides.
        image: an image with objects, on which ONNX is verified. By default, a generated one.
        options: the keyword arguments of `resolve_model`.

    Returns:
        "files", "classes", "score_thresholds", and "needs": what the files need beyond Detectron2
        or onnxruntime. For ONNX, also "check": the result of the verification.
    """
    onnx_path = _get_onnx_path(output, format)
    spec = resolve_model(model, **options)
    class_names = get_display_class_names(spec.config)
    summary = {"classes": class_names, "score_thresholds": dict(spec.score_thresholds)}
    if onnx_path:
        with guard_output_file(onnx_path) as path:
            graph, verification = export_onnx(spec, class_names, image)
            write_file(path, graph)
        return summary | {"files": [str(path)], "needs": "", "check": verification}

    file_names = get_model_file_names(spec.config)
    with guard_output_directory(output, file_names) as directory:
        detector = load_detector(spec.config)
        needs = write_model(_apply_device_override(spec), detector, directory, portable=True)
    return summary | {"files": [str(directory / name) for name in file_names], "needs": needs}


def _get_onnx_path(output: PathLike, format: str | None) -> Path | None:
    """Return the ONNX file to write, or None if `output` is to be a directory of model files."""
    if format not in (None, *_FORMATS):
        raise SetupError(f"Unknown format {format!r}. Choose from {', '.join(_FORMATS)}.")
    path = Path(output).expanduser()
    suffix = path.suffix.lower()
    if suffix == ".onnx" and format != "detectron2":
        return path
    is_directory = path.is_dir() or os.fspath(output).endswith(os.sep)
    if _FILE_SUFFIX.fullmatch(suffix) and not is_directory:
        raise SetupError(
            f"Cannot export to {output}. The formats are detectron2, which writes a directory, and "
            "onnx, which writes a file that ends in .onnx. Other runtimes, such as TensorRT, "
            f"convert the ONNX file. For a directory of this name, end --output with {os.sep}."
        )
    return path / "model.onnx" if format == "onnx" else None


def _apply_device_override(spec: ModelSpec) -> ModelSpec:
    """For `export` alone, an override of MODEL.DEVICE also names the device to deploy on."""
    if "MODEL.DEVICE" not in spec.user_overrides:
        return spec
    settings = spec.deployment_settings | {"MODEL.DEVICE": spec.config.MODEL.DEVICE}
    return replace(spec, deployment_settings=settings)
