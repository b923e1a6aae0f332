"""Exporting a detector as an ONNX graph, verified in onnxruntime against PyTorch."""

import io
import json
import os
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from da_det.config import override_config
from da_det.data.datasets import attach_preprocessing, get_intensity_range
from da_det.data.images.synthetic import write_shapes
from da_det.detectors import Detector
from da_det.errors import SetupError
from da_det.models.model_spec import ModelSpec
from da_det.models.predictor import Predictor
from da_det.utils.paths import PathLike

# The maximum absolute difference from PyTorch, for each output.
_TOLERANCES = {"boxes": 0.1, "scores": 1e-3, "classes": 0, "masks": 1e-2}
# Below 1, because rounding decides between boxes whose scores are nearly equal.
_MIN_AGREEMENT = 0.95
_MIN_VERIFIED_DETECTIONS = 10
_OPSET_VERSION = 16  # The first that has aligned RoIAlign.


def export_onnx(
    spec: ModelSpec, class_names: list[str], image: PathLike | None
) -> tuple[bytes, dict[str, Any]]:
    """Return the ONNX file's content, and how many detections were compared and agreed.

    Args:
        spec: the model. Its per-class thresholds go into the metadata, not into the graph.
        class_names: the name of each class id.
        image: the image file to verify the graph on, or None for a generated one.
    """
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise SetupError("ONNX export needs two more packages: pip install onnx onnxruntime")
    if spec.config.MODEL.KEYPOINT_ON:
        raise SetupError("Keypoints cannot be exported as ONNX. Set MODEL.KEYPOINT_ON False.")
    cfg = override_config(
        spec.config, {"MODEL.DEVICE": "cpu", "DA.SPEEDUPS": False, "DA.BFLOAT16": False}
    )
    predictor = Predictor(replace(spec, config=cfg))
    detector = predictor.detector
    if detector.preprocessors:
        names = " and ".join(detector.preprocessors)
        raise SetupError(
            f"ONNX cannot hold this model's {names}. {_describe_alternative_export(detector)}"
        )

    pixels = _read_pixels(predictor, image)
    metadata = _build_metadata(spec, class_names)
    module = _TracedModule(detector, cfg)
    graph, verification = _trace_and_verify(module, pixels, metadata)
    if verification["detections"] < _MIN_VERIFIED_DETECTIONS:
        # Too few detections verify little, so also verify a graph that has no score threshold.
        with detector.override_test_limits(0.0, capped=True):
            _, verification = _trace_and_verify(module, pixels, metadata)
    if not verification["detections"]:
        raise SetupError("The model detects nothing to verify ONNX on. Pass an image by --image.")
    return graph, verification | {"image": str(image or "a generated image")}


def _describe_alternative_export(detector: Detector) -> str:
    if detector.saved_files:
        return (
            "Export it to a directory instead (--output DIR), and convert the files there with "
            f"the ONNX exporter of the model's own library. {detector.usage}"
        )
    return "Export it to a directory instead (--output DIR), and run it with PyTorch."


def _read_pixels(predictor: Predictor, image: PathLike | None) -> Tensor:
    """Return the resized (C, H, W) float input of the model for `image`, or for a generated one."""
    with tempfile.TemporaryDirectory() as directory:
        if not image:
            image_directory = Path(directory, "shapes")
            write_shapes(image_directory, 1, False, 0, 256)
            image = next(image_directory.iterdir())
        (record,) = attach_preprocessing(predictor.cfg, [{"file_name": os.path.expanduser(image)}])
        return predictor.map_record(record | {"tile": 0})["image"].float()


def _build_metadata(spec: ModelSpec, class_names: list[str]) -> dict[str, str]:
    cfg = spec.config
    metadata = {
        "classes": json.dumps(class_names),
        "format": cfg.INPUT.FORMAT,
        "min_size": str(cfg.INPUT.MIN_SIZE_TEST),
        "max_size": str(cfg.INPUT.MAX_SIZE_TEST),
        "score_thresholds": json.dumps(dict(spec.score_thresholds)),
    }
    if get_intensity_range(cfg):
        metadata["window"] = json.dumps(get_intensity_range(cfg))
    if cfg.DA.TILE:
        metadata["tile"] = json.dumps(cfg.DA.TILE)
    return metadata


class _TracedModule(nn.Module):
    """Maps one resized (C, H, W) image to a tensor for each of `output_names`."""

    def __init__(self, detector: Detector, cfg: CfgNode) -> None:
        super().__init__()
        self.detector = detector
        self.model = detector.model  # Registers the parameters.
        self.output_names = ["boxes", "scores", "classes"]
        if cfg.MODEL.MASK_ON:
            self.output_names.append("masks")
        self.eval()

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        instances = self.detector.trace_detections(image)
        outputs = instances.pred_boxes.tensor, instances.scores, instances.pred_classes
        if "masks" in self.output_names:
            return *outputs, instances.pred_masks
        return outputs


@torch.no_grad()
def _trace_and_verify(
    module: _TracedModule, pixels: Tensor, metadata: dict[str, str]
) -> tuple[bytes, dict[str, Any]]:
    import onnxruntime

    # Tracing can turn a size into a constant, so the second input has another size.
    _, height, width = pixels.shape
    cropped_pixels = pixels[:, : height * 5 // 8 + 1, : width * 7 // 8 + 1].contiguous()
    inputs = [pixels, cropped_pixels]
    session_options = onnxruntime.SessionOptions()
    session_options.log_severity_level = 4
    session_options.intra_op_num_threads = torch.get_num_threads()
    suggestion = _describe_alternative_export(module.detector)
    try:
        graph = _trace_graph(module, pixels, metadata)
        session = onnxruntime.InferenceSession(graph, session_options, ["CPUExecutionProvider"])
        onnx_outputs = [session.run(None, {"image": image.numpy()}) for image in inputs]
        # The graph must also run on an image in which it may detect nothing.
        session.run(None, {"image": torch.zeros_like(cropped_pixels).numpy()})
    except SetupError:
        raise
    except Exception as error:  # The errors of onnxruntime have no common base class.
        raise SetupError(
            f"This model cannot be traced as an ONNX graph that takes any image size. {suggestion}"
        ) from error

    detection_count = 0
    agreed_count = 0
    for image, arrays in zip(inputs, onnx_outputs, strict=True):
        is_match = _match_detections(module.output_names, module(image), arrays)
        detection_count += max(is_match.shape)
        agreed_count += int(is_match.any(1).sum())
    if agreed_count < _MIN_AGREEMENT * detection_count:
        raise SetupError(
            f"onnxruntime agrees with PyTorch on only {agreed_count} of {detection_count} "
            "detections, so nothing was written. A module may branch on its input, which tracing "
            f"does not record. {suggestion}"
        )
    return graph, {"detections": detection_count, "agreed": agreed_count}


def _match_detections(names: list[str], tensors: tuple[Tensor, ...], arrays: list[Any]) -> Tensor:
    """Return a (PyTorch detections, ONNX detections) mask of the pairs within all tolerances."""
    is_match = torch.ones(len(tensors[0]), len(arrays[0]), dtype=torch.bool)
    for name, tensor, array in zip(names, tensors, arrays, strict=True):
        expected = tensor[:, None].flatten(1).float()
        actual = torch.from_numpy(array)[:, None].flatten(1).float()
        is_match &= torch.cdist(expected, actual, p=torch.inf) <= _TOLERANCES[name]
    return is_match


def _trace_graph(module: _TracedModule, pixels: Tensor, metadata: dict[str, str]) -> bytes:
    import onnx

    dynamic_axes = {name: {0: "objects"} for name in module.output_names}
    dynamic_axes["image"] = {1: "height", 2: "width"}
    stream: Any = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The verification covers what the tracer warns about.
        torch.onnx.export(
            module,
            (pixels,),
            stream,
            input_names=["image"],
            output_names=module.output_names,
            dynamic_axes=dynamic_axes,
            opset_version=_OPSET_VERSION,
            dynamo=False,
        )
    model = onnx.load_from_string(stream.getvalue())
    _remove_single_output_splits(model.graph)
    onnx.helper.set_model_props(model, metadata)
    return model.SerializeToString()


def _remove_single_output_splits(graph: Any) -> None:
    """Remove the heads' splits of rows by image, which make the row count a constant."""
    for node in graph.node:
        if node.op_type == "Split" and len(node.output) == 1:
            node.op_type = "Identity"
            del node.input[1:]
            del node.attribute[:]
    used_names = set(_iter_used_names(graph))
    for node in list(graph.node):
        # onnxruntime would warn about each unused constant.
        if node.op_type == "Constant" and node.output[0] not in used_names:
            graph.node.remove(node)


def _iter_used_names(graph: Any) -> Iterator[str]:
    """Yield the name of each value that `graph` or one of its subgraphs reads."""
    yield from (output.name for output in graph.output)
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            yield from _iter_used_names(attribute.g)
