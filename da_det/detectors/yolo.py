"""The YOLO detectors of Ultralytics, with that library's own letterbox, loss and decoding.

`ultralytics` is licensed under AGPL-3.0. It is optional, and imported only to use such a model.

Shapes: N images, K classes, A anchor points, H x W pixels.
"""

import copy
import io
import math
import os
import re
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import detectron2.data.transforms as T
import msgspec
import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn
from torchvision.ops import batched_nms, box_convert
from torchvision.transforms.functional import rgb_to_grayscale

from da_det.config import get_num_classes
from da_det.data.batches.mapper import DomainMapper, Mapper
from da_det.data.reading.class_names import normalize_class_name
from da_det.detectors.attribute_overrides import override_attributes, use_running_statistics
from da_det.detectors.grouping import group_indices
from da_det.detectors.interface import Detector
from da_det.detectors.optimized.precision import Float32Conv2d, has_fast_bfloat16
from da_det.detectors.registry import DETECTORS
from da_det.detectors.training_settings import build_flip_augmentations, register_gradient_clipping
from da_det.errors import SetupError
from da_det.structures import Batch, ForwardPass
from da_det.utils.files import get_cache_directory
from da_det.utils.permissions import is_file_permitted

_ARCHITECTURE_FILE = "architecture.json"
_METADATA_KEY = "da_det"  # in a checkpoint of Ultralytics: the entries of model.pth but "model"
_PADDING_VALUE = 114
_LOSS_NAMES = ("loss_box", "loss_cls", "loss_dfl")  # in the order of Ultralytics' loss vector
_TRAINING_ARGUMENTS = ("box", "cls", "dfl", "max_det", "single_cls")
_TASK_NAMES = {
    "classify": "classification",
    "depth": "depth estimation",
    "obb": "rotated box (obb)",
    "pose": "pose estimation",
    "segment": "segmentation",
    "semantic": "semantic segmentation",
}


class Architecture(msgspec.Struct, frozen=True):
    """Everything but the weights of a checkpoint, as plain data."""

    definition: dict[str, Any]
    """The content of the model's YAML file."""
    class_branch_width: int
    """Fine-tuning keeps the pretrained width, so `definition` does not determine it."""
    is_fused: bool
    """Whether batch norm is folded into the convolutions, which leaves one branch of the head."""
    is_nms_free: bool
    """Whether only the one-to-one branch is left."""
    image_size: int
    training_arguments: dict[str, Any]
    license: str


@DETECTORS.register("ultralytics")
class Ultralytics(Detector):
    """A YOLO detection model, defined by its .pt file or by the architecture.json of a run.

    Batch norm always uses the checkpoint's running statistics, and only its scale and bias train.
    So the student, its moving average and the deployed model normalise identically, whatever the
    batch size and the number of devices.
    """

    box_loss_words = frozenset({"box", "dfl"})
    has_named_classes = False
    checkpoint_suffix = ".pt"
    saved_files = (_ARCHITECTURE_FILE,)
    usage = 'Ultralytics loads it by YOLO("model.pt").'

    @classmethod
    def can_open(cls, name: str) -> bool:
        """Recognise a checkpoint by the names in its pickle, without unpickling it."""
        if not (name.endswith(cls.checkpoint_suffix) and os.path.isfile(name)):
            return False
        try:
            with zipfile.ZipFile(name) as archive:
                entries = [entry for entry in archive.namelist() if entry.endswith("/data.pkl")]
                return any(b"ultralytics.nn." in archive.read(entry) for entry in entries)
        except zipfile.BadZipFile:  # a truncated archive, for which reading gives the error
            with open(name, "rb") as file:
                return file.read(2) in (b"PK", b"")

    @classmethod
    def configure(cls, cfg: CfgNode) -> None:
        super().configure(cfg)
        defaults = import_ultralytics().utils
        architecture = _read_architecture(cfg.DA.DEFINITION)
        if cls.can_open(cfg.DA.DEFINITION):
            cfg.MODEL.WEIGHTS = cfg.DA.DEFINITION
        cfg.MODEL.ROI_HEADS.NUM_CLASSES = architecture.definition["nc"]
        cfg.MODEL.ROI_HEADS.NMS_THRESH_TEST = defaults.PREDICT_IOU
        max_detections = architecture.training_arguments.get("max_det") or 0
        cfg.TEST.DETECTIONS_PER_IMAGE = max(max_detections, defaults.PREDICT_MAX_DET)
        size = architecture.image_size
        cfg.INPUT.update(MIN_SIZE_TRAIN=(size,), MAX_SIZE_TRAIN=size)
        cfg.INPUT.update(MIN_SIZE_TEST=size, MAX_SIZE_TEST=size)
        # The loss trains every anchor point of an omitted object as a negative, without sampling,
        # so each detection that is more likely right than wrong becomes a pseudo-label.
        cfg.DA.MEAN_TEACHER.THRESHOLDS = (0.5, 0.5)
        cfg.SOLVER.CLIP_GRADIENTS.ENABLED = True
        for key, value in cls.fine_tuning(cfg).items():
            cfg.merge_from_list([key, value])

    @classmethod
    def fine_tuning(cls, cfg: CfgNode) -> dict[str, Any]:
        """A tenth of the AdamW rate at which Ultralytics trains, and its gradient norm limit."""
        return {"SOLVER.BASE_LR": 2e-4, "SOLVER.CLIP_GRADIENTS.CLIP_VALUE": 10.0}

    @classmethod
    def build(cls, cfg: CfgNode) -> nn.Module:
        return _build_model(_read_architecture(cfg.DA.DEFINITION), get_num_classes(cfg))

    @classmethod
    def mapper(cls, cfg: CfgNode, is_train: bool) -> Mapper:
        if not is_train:
            resize = _LetterboxResize([cfg.INPUT.MIN_SIZE_TEST], cfg.INPUT.MAX_SIZE_TEST)
            return DomainMapper(cfg, is_train, augmentations=[resize])
        sizes = cfg.INPUT.MIN_SIZE_TRAIN
        if cfg.INPUT.MIN_SIZE_TRAIN_SAMPLING == "range":
            sizes = range(sizes[0], sizes[1] + 1)
        resize = _LetterboxResize(sizes, cfg.INPUT.MAX_SIZE_TRAIN)
        return DomainMapper(cfg, is_train, augmentations=[resize, *build_flip_augmentations(cfg)])

    @classmethod
    def optimizer(cls, cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
        """Return AdamW. `SOLVER.CLIP_GRADIENTS` applies to the norm of all gradients together."""
        solver = cfg.SOLVER
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(
            parameters, solver.BASE_LR, weight_decay=solver.WEIGHT_DECAY, foreach=True
        )
        register_gradient_clipping(optimizer, cfg)
        return optimizer

    @classmethod
    def read_library_checkpoint(cls, path: str) -> dict[str, Any]:
        _, checkpoint = _read_checkpoint(path)
        return checkpoint | {"model": dict(checkpoint["model"])}  # the caller may remove entries

    def serialize_library_checkpoint(self, checkpoint: dict[str, Any]) -> bytes:
        architecture = self._architecture
        model = _build_model(architecture, self._head.nc)  # without the modules of DA.SPEEDUPS
        model.load_state_dict(checkpoint["model"])
        model.names = dict(enumerate(self.classes)) or model.names
        model.task = "detect"
        model.args = architecture.training_arguments | {
            "task": "detect",
            "imgsz": self.cfg.INPUT.MAX_SIZE_TEST,
        }
        content = {
            "model": model.eval(),
            "epoch": -1,
            "train_args": model.args,
            "version": import_ultralytics().__version__,
            "license": architecture.license,
            _METADATA_KEY: {key: value for key, value in checkpoint.items() if key != "model"},
        }
        stream = io.BytesIO()
        torch.save(content, stream)
        return stream.getvalue()

    def save(self, directory: Path) -> dict[str, Any]:
        (directory / _ARCHITECTURE_FILE).write_bytes(msgspec.json.encode(self._architecture))
        return {"DA.DEFINITION": _ARCHITECTURE_FILE}

    def is_class_layer(self, key: str) -> bool:
        return re.search(r"cv3\.\d+\.2\.(weight|bias)$", key) is not None

    def prefers_bfloat16(self) -> bool:
        return has_fast_bfloat16() and self.cfg.MODEL.DEVICE == "cpu"

    def apply_speedups(self) -> None:
        self.model.to(memory_format=torch.channels_last)
        for name, module in self._head.named_modules():
            is_output_layer = name.endswith(".2") or name == "dfl.conv"
            if is_output_layer and type(module) is nn.Conv2d:
                module.__class__ = Float32Conv2d

    def autocast(self) -> AbstractContextManager[Any]:
        """Only training steps use bfloat16, so that predictions equal those of Ultralytics."""
        return super().autocast() if self.model.training else nullcontext()

    def run(self, batch: Batch, rois_per_image: int | None = None) -> ForwardPass:
        """Defer the labelled images' losses, so that pseudo-labelled images can share the pass."""
        forward_pass = ForwardPass.from_batch(batch, self.layout, self.device)
        labelled_images = forward_pass.batch[forward_pass.labelled]
        if labelled_images:
            forward_pass.compute_losses = lambda _: self.losses(labelled_images)
        return forward_pass

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        return self._compute_batch_losses([batch])[0]

    def can_compute_joint_losses(self, forward_pass: ForwardPass) -> bool:
        has_both_parts = 0 < forward_pass.unlabelled.start < len(forward_pass.batch)
        return has_both_parts and "losses" not in vars(forward_pass)

    def compute_joint_losses(
        self, forward_pass: ForwardPass, labels: list[Instances], ignore_boxes: list[Boxes]
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        pairs = zip(forward_pass.batch[forward_pass.unlabelled], labels, strict=True)
        pseudo_labelled = [record | {"instances": instances} for record, instances in pairs]
        labelled = forward_pass.batch[forward_pass.labelled]
        losses, pseudo_losses = self._compute_batch_losses([labelled, pseudo_labelled])
        return losses, pseudo_losses

    def detect(self, batch: Batch) -> list[Instances]:
        # One pass per canvas size, so that an image's padding does not depend on its batch.
        canvas_sizes = [self._round_up_size(*record["image"].shape[1:]) for record in batch]
        results = {}
        for indices in group_indices(canvas_sizes):
            images = [batch[index]["image"] for index in indices]
            canvases, offsets = self._pad_images(images, canvas_sizes[indices[0]])
            tables = import_ultralytics().utils.nms.non_max_suppression(
                self.model(canvases),
                conf_thres=self.test_limits[0],
                iou_thres=self.cfg.MODEL.ROI_HEADS.NMS_THRESH_TEST,
                max_det=self.cfg.TEST.DETECTIONS_PER_IMAGE,
                max_time_img=math.inf,  # after a timeout, it would return no boxes
                end2end=self._head.end2end,
            )
            for index, image, offset, rows in zip(indices, images, offsets, tables, strict=True):
                results[index] = _build_detections(rows, offset, image.shape[1:])
        return [results[index] for index in range(len(batch))]

    def trace_detections(self, image: Tensor) -> Instances:
        """Use torchvision's NMS, since that of Ultralytics branches on its input."""
        canvases, offsets = self._pad_images([image], self._round_up_size(*image.shape[1:]))
        with override_attributes([self._head], dynamic=True, export=True, xyxy=True):
            rows = self.model(canvases)[0]
        if not self._head.end2end:  # (4 + K, A)
            scores, class_ids = rows[4:].max(0)
            rows = torch.cat([rows[:4], scores[None], class_ids[None].float()]).t()
        rows = rows[rows[:, 4] > self.test_limits[0]]
        if not self._head.end2end:
            iou_threshold = self.cfg.MODEL.ROI_HEADS.NMS_THRESH_TEST
            rows = rows[batched_nms(rows[:, :4], rows[:, 4], rows[:, 5].long(), iou_threshold)]
        return _build_detections(rows[: self.test_limits[1]], offsets[0], image.shape[1:])

    @property
    def _head(self) -> Any:
        return self.model.model[-1]

    @cached_property
    def _architecture(self) -> Architecture:
        architecture = _read_architecture(self.cfg.DA.DEFINITION)
        definition = architecture.definition | {"nc": self._head.nc}
        return msgspec.structs.replace(architecture, definition=definition)

    @cached_property
    def _criterion(self) -> Any:
        """Created at the first step, since it stores the model's device."""
        criterion = self.model.init_criterion()
        return criterion.one2one if self._head.end2end else criterion

    @cached_property
    def _stride(self) -> int:
        return _get_padding_stride(self.model)

    def _round_up_size(self, height: int, width: int) -> tuple[int, int]:
        stride = self._stride
        return (height + stride - 1) // stride * stride, (width + stride - 1) // stride * stride

    def _pad_images(
        self, images: list[Tensor], canvas_size: tuple[int, int]
    ) -> tuple[Tensor, list[Tensor]]:
        """Centre (3, H, W) `images` on canvases. Return the model's input, and (4,) box offsets."""
        canvases = []
        offsets = []
        for image in images:
            vertical = canvas_size[0] - image.shape[1]
            horizontal = canvas_size[1] - image.shape[2]
            top = vertical // 2
            left = horizontal // 2
            padding = (left, horizontal - left, top, vertical - top)
            canvases.append(F.pad(image.to(self.device).float(), padding, value=_PADDING_VALUE))
            # While tracing, sizes are tensors, which `torch.tensor` would turn into constants.
            values = [x if torch.is_tensor(x) else torch.tensor(x) for x in (left, top, left, top)]
            offsets.append(torch.stack(values).to(self.device))
        pixels = torch.stack(canvases) / 255
        if self.model.yaml["channels"] == 1:
            pixels = rgb_to_grayscale(pixels)
        return pixels, offsets

    def _compute_batch_losses(self, batches: list[Batch]) -> list[dict[str, Tensor]]:
        """Return the losses of each of the labelled `batches`, from one forward pass over all."""
        records = [record for batch in batches for record in batch]
        images = [record["image"] for record in records]
        # On a CPU, a strided bfloat16 convolution has a wrong gradient at a width of 1.
        min_side = 2 * self._stride
        canvas_size = self._round_up_size(
            max(min_side, *(image.shape[1] for image in images)),
            max(min_side, *(image.shape[2] for image in images)),
        )
        canvases, offsets = self._pad_images(images, canvas_size)
        outputs = self._compute_training_outputs(canvases)

        results = []
        start = 0
        for batch in batches:
            indices = slice(start, start + len(batch))
            start = indices.stop
            targets = _build_targets(batch, offsets[indices], canvas_size)
            with torch.autocast(self.device.type, enabled=False):
                loss_sums, _ = self._criterion(_select_outputs(outputs, indices), targets)
            results.append(dict(zip(_LOSS_NAMES, loss_sums / len(batch), strict=True)))
        return results

    def _compute_training_outputs(self, canvases: Tensor) -> dict[str, Any]:
        """Return the head's undecoded outputs, for which batch norm uses its running statistics."""
        with use_running_statistics(self.model):
            if not self._head.end2end:
                return self.model(canvases)
            # In training mode the one-to-one branch detaches its input. Here it is the only branch.
            with override_attributes([self._head], training=False):
                return self.model(canvases)[1]["one2one"]


class _LetterboxResize(T.Augmentation):
    """Resizes as Ultralytics' letterbox does. The detector pads, after the methods' changes."""

    def __init__(self, short_sides: Sequence[int], max_size: int) -> None:
        """
        Args:
            short_sides: the limits on the shorter side, of which one is sampled. 0 means no resize.
            max_size: the limit on the longer side.
        """
        self.short_sides = short_sides
        self.max_size = max_size

    def get_transform(self, image: np.ndarray) -> T.Transform:
        size = image.shape[:2]
        short_side = int(np.random.choice(self.short_sides))
        if not short_side:
            return T.NoOpTransform()
        scale = min(short_side / min(size), self.max_size / max(size))
        return _LetterboxTransform(*size, *(max(round(side * scale), 1) for side in size))


class _LetterboxTransform(T.ResizeTransform):
    def apply_image(self, img: np.ndarray, interp: Any = None) -> np.ndarray:
        letterbox_class = import_ultralytics().data.augment.LetterBox
        letterbox = letterbox_class((self.new_h, self.new_w), scale_fill=True)
        return letterbox(image=np.ascontiguousarray(img))


def import_ultralytics() -> Any:
    """Return the `ultralytics` package. Its first import is offline, with settings of its own."""
    if "ultralytics" not in sys.modules:
        config_directory = get_cache_directory() / "ultralytics"
        os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false")
        os.environ.setdefault("YOLO_CONFIG_DIR", str(config_directory))
        os.environ.setdefault("YOLO_VERBOSE", "false")  # it logs to stdout
    try:
        with np.printoptions():  # restores the options, which the import changes
            import ultralytics.data.augment
            import ultralytics.nn.tasks
            import ultralytics.utils.nms
    except ImportError as error:
        raise SetupError(
            "An Ultralytics model needs: pip install ultralytics. Its licence is AGPL-3.0."
        ) from error
    return ultralytics


def _read_architecture(path: str) -> Architecture:
    """Return the architecture in `path`, which is a checkpoint or an architecture.json."""
    if Ultralytics.can_open(path):
        return _read_checkpoint(path)[0]
    try:
        return msgspec.json.decode(Path(path).read_bytes(), type=Architecture)
    except (OSError, msgspec.DecodeError) as error:
        raise SetupError(
            f"DA.DEFINITION is {path!r}, which is neither a checkpoint of Ultralytics nor the "
            f"{_ARCHITECTURE_FILE} of a run. ({error})"
        ) from error


def _read_checkpoint(path: str) -> tuple[Architecture, dict[str, Any]]:
    """Return the architecture in the .pt file `path`, and its content in the form of model.pth."""
    if not is_file_permitted(path):
        raise SetupError(
            f"{path} is a checkpoint of Ultralytics, a format that can execute code, so it is "
            "opened only if you name it. Pass it by --model, without --config."
        )
    status = os.stat(path)
    return _convert_checkpoint(os.path.abspath(path), status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=2)  # a model and its teacher
def _convert_checkpoint(path: str, *_cache_key: int) -> tuple[Architecture, dict[str, Any]]:
    ultralytics = import_ultralytics()
    try:
        with tempfile.TemporaryDirectory() as directory:
            # Given a name such as yolov5n.pt, the loader would download another file instead.
            link = Path(directory, "checkpoint.pt")
            link.symlink_to(path)
            content, _ = ultralytics.nn.tasks.torch_safe_load(str(link), safe_only=True)
        model = content.get("ema") or content["model"]
        model = getattr(model, "student_model", model).float().eval()
        definition = dict(model.yaml)
    except Exception as error:  # A damaged pickle can raise any exception.
        raise SetupError(
            f"Cannot read {path} as a checkpoint of Ultralytics {ultralytics.__version__}. It is "
            f"damaged, or holds objects other than that library's own layers. ({error})"
        ) from error
    _check_supported(path, definition)

    head = model.model[-1]
    arguments = ultralytics.utils.DEFAULT_CFG_DICT | (content.get("train_args") or {})
    stride = _get_padding_stride(model)
    definition.pop("yaml_file", None)  # a path on the machine that trained it
    channels = definition.get("channels", definition.get("ch", 3))
    architecture = Architecture(
        definition=definition | {"nc": head.nc, "channels": channels},
        class_branch_width=_get_class_branches(head)[0][-1].in_channels,
        is_fused=model.is_fused(),
        is_nms_free=head.cv2 is None,
        image_size=math.ceil(np.max(arguments["imgsz"]) / stride) * stride,
        training_arguments={name: arguments[name] for name in _TRAINING_ARGUMENTS},
        license=content.get("license", ""),
    )
    _verify_architecture(path, architecture, model)

    checkpoint = content.get(_METADATA_KEY, {}) | {"model": model.state_dict()}
    names = [normalize_class_name(str(model.names[index])) for index in range(head.nc)]
    are_placeholders = names == [str(index) for index in range(head.nc)]
    return architecture, checkpoint | {"classes": [] if are_placeholders else names}


def _check_supported(path: str, definition: dict[str, Any]) -> None:
    """Raise `SetupError` unless `definition` is that of a YOLO that detects fixed classes."""
    task = import_ultralytics().nn.tasks.guess_model_task(definition)
    if task != "detect":
        raise SetupError(
            f"{path} is a model for {_TASK_NAMES.get(task, task)}, and adapting its boxes would "
            "leave its other outputs unverified. Name a model whose task is detect."
        )
    head_name = definition["head"][-1][2]
    if head_name not in ("Detect", "v10Detect"):
        raise SetupError(
            f"{path} has the head {head_name}. Ultralytics' RT-DETR, YOLO-World and YOLOE are not "
            "supported. Name a YOLO with a Detect head, or a Hugging Face model such as RT-DETR."
        )
    if definition.get("channels", 3) not in (1, 3):
        raise SetupError(
            f"{path} takes {definition['channels']} channels. Name a model that takes 1 or 3."
        )


@torch.no_grad()
def _verify_architecture(path: str, architecture: Architecture, model: Any) -> None:
    """Raise `SetupError` unless `architecture` reproduces the outputs of the unpickled `model`."""
    side = 2 * _get_padding_stride(model)
    shape = (1, architecture.definition["channels"], side, side)
    pixels = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    model.model[-1].shape = None  # its cached anchors may be in half precision
    if not architecture.is_nms_free:
        model.end2end = False  # as Ultralytics predicts by default
    try:
        with torch.random.fork_rng(devices=[]):
            rebuilt_model = _build_model(architecture, architecture.definition["nc"]).eval()
        rebuilt_model.load_state_dict(model.state_dict())
        torch.testing.assert_close(rebuilt_model(pixels)[0], model(pixels)[0], rtol=1e-3, atol=1e-3)
    except (AssertionError, RuntimeError) as error:
        raise SetupError(
            f"The layers in {path} differ from those that its YAML definition builds, as after "
            "pruning or quantisation. Name the checkpoint from before that change. "
            f"({str(error)[:300]})"
        ) from error


def _build_model(architecture: Architecture, num_classes: int) -> Any:
    """Return an untrained `DetectionModel` of `architecture`, with `num_classes` outputs."""
    ultralytics = import_ultralytics()
    definition = copy.deepcopy(architecture.definition)
    for _, _, name, arguments in definition["backbone"] + definition["head"]:
        if not (name.startswith("nn.") or name in ultralytics.nn.modules.__all__):
            raise SetupError(f"The model has a layer {name}, which Ultralytics does not provide.")
        if name == "TorchVision":
            arguments[2:3] = [None]  # the name of pretrained weights, which it would download

    # The head derives the width of its class branches from the number of classes.
    definition["nc"] = architecture.class_branch_width
    model = ultralytics.nn.tasks.DetectionModel(definition, definition["channels"], verbose=False)
    head = model.model[-1]
    for branch in _get_class_branches(head):
        branch[-1] = nn.Conv2d(branch[-1].in_channels, num_classes, 1)
    head.no += num_classes - head.nc
    head.nc = model.nc = model.yaml["nc"] = num_classes
    head.bias_init()
    model.names = {index: str(index) for index in range(num_classes)}
    model.args = SimpleNamespace(**architecture.training_arguments)

    if architecture.is_fused:
        model.end2end = architecture.is_nms_free
        model.fuse(verbose=False).requires_grad_(True)
        head.dfl.requires_grad_(False)  # constant weights that compute an expected value
    return model


def _get_class_branches(head: Any) -> list[Any]:
    """Return the `nn.Sequential` that computes class scores, of each level and branch of `head`."""
    return [*(head.cv3 or ()), *(getattr(head, "one2one_cv3", None) or ())]


def _get_padding_stride(model: Any) -> int:
    return max(int(model.stride.max()), 32)


def _build_targets(
    batch: Batch, offsets: list[Tensor], canvas_size: tuple[int, int]
) -> dict[str, Tensor]:
    """Return the labels of `batch` for Ultralytics' loss, as fractions of `canvas_size`."""
    boxes = []
    class_ids = []
    image_indices = []
    for index, (record, offset) in enumerate(zip(batch, offsets, strict=True)):
        instances = record["instances"].to(offset.device)
        boxes.append(instances.gt_boxes.tensor + offset)
        class_ids.append(instances.gt_classes)
        image_indices.append(torch.full_like(instances.gt_classes, index))
    height, width = canvas_size
    fractions = torch.cat(boxes) / boxes[0].new_tensor([width, height, width, height])
    return {
        "bboxes": box_convert(fractions, "xyxy", "cxcywh"),
        "cls": torch.cat(class_ids).float(),
        "batch_idx": torch.cat(image_indices).float(),
    }


def _select_outputs(outputs: dict[str, Any], indices: slice) -> dict[str, Any]:
    """Return the head's `outputs` for the images at `indices`, with boxes and scores in float32."""
    if "one2one" in outputs:
        return {name: _select_outputs(branch, indices) for name, branch in outputs.items()}
    return {
        "boxes": outputs["boxes"][indices].float(),
        "scores": outputs["scores"][indices].float(),
        "feats": [feature_map[indices] for feature_map in outputs["feats"]],
    }


def _build_detections(rows: Tensor, offset: Tensor, image_size: Any) -> Instances:
    """Convert rows of (x0, y0, x1, y1, score, class id) on a canvas to the image at `offset`."""
    boxes = Boxes(rows[:, :4] - offset)
    boxes.clip(image_size)
    return Instances(
        tuple(image_size), pred_boxes=boxes, scores=rows[:, 4], pred_classes=rows[:, 5].long()
    )
