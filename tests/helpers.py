"""Tiny detectors and generated inputs."""

import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from detectron2.modeling import ROI_HEADS_REGISTRY, GeneralizedRCNN, StandardROIHeads
from detectron2.structures import BitMasks, Boxes, Instances
from detectron2.utils.env import seed_all_rng
from forking import run_script
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from da_det import METHODS, DomainAdaptiveRCNN
from da_det.engine import run
from da_det.structures import DetectorOutputSpec, FeatureSpec, ForwardPass, RoIs
from da_det.utils.seeding import use_seed

ROOT = Path(__file__).parents[1]
ALL_METHODS = list(METHODS)
SELF_CONTAINED = [name for name in METHODS if METHODS[name].job is None]  # they need no other input

_TINY_SETTINGS = {
    "MODEL.DEVICE": "cpu",
    "MODEL.WEIGHTS": "",
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 4,
    "MODEL.FPN.OUT_CHANNELS": 16,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 24,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 24,
    "MODEL.ROI_HEADS.NUM_CLASSES": 3,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 32,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 8,
    "INPUT.MIN_SIZE_TRAIN": [64],
    "INPUT.MIN_SIZE_TEST": 64,
    "SOLVER.MAX_ITER": 3,
    "SOLVER.STEPS": [],
    "SOLVER.WARMUP_ITERS": 0,
    "DATALOADER.NUM_WORKERS": 0,
    "DA.MEAN_TEACHER.BURN_IN": 0.0,
    "DA.MEAN_TEACHER.THRESHOLDS": (0.2, 0.8),  # low enough for an untrained detector
    "DA.ROIS_PER_IMAGE": 6,
    "DA.SURVEY.IMAGES": 2,
    "DA.SELECTION.IMAGES": 3,
    "DA.DIVERGENCE.IMAGES": 2,
    "SEED": 0,
}
ARCHITECTURES = {
    "fpn": {},
    "mask": {"MODEL.MASK_ON": True, "MODEL.ROI_MASK_HEAD.NUM_CONV": 1},
    "cascade": {
        "MODEL.ROI_HEADS.NAME": "CascadeROIHeads",
        "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True,
    },
    "c4": {
        "MODEL.BACKBONE.NAME": "build_resnet_backbone",
        "MODEL.RESNETS.OUT_FEATURES": ["res4"],
        "MODEL.ANCHOR_GENERATOR.SIZES": [[16, 32]],
        "MODEL.RPN.IN_FEATURES": ["res4"],
        "MODEL.ROI_HEADS.NAME": "Res5ROIHeads",
        "MODEL.ROI_HEADS.IN_FEATURES": ["res4"],
    },
    "vgg": {"MODEL.ANCHOR_GENERATOR.SIZES": [[16, 32]]},
}


@ROI_HEADS_REGISTRY.register()
class ViewingHeads(StandardROIHeads):
    """Custom heads that call `view`, which fails on a channels-last tensor."""

    def forward(self, images, features, proposals, targets=None):
        self.seen = features["p2"].view(len(images), -1)
        return super().forward(images, features, proposals, targets)


def make_tiny_config(architecture, *overrides):
    """Return the config of a tiny detector. `architecture` is a key of `ARCHITECTURES`."""
    base_name = "base_vgg16.yaml" if architecture == "vgg" else "base_r50_fpn.yaml"
    settings = _TINY_SETTINGS | ARCHITECTURES[architecture]
    tokens = [token for pair in settings.items() for token in pair]
    return run.load_config(ROOT / "configs" / base_name, [*tokens, *overrides])


def build_tiny_model(cfg, stock=False):
    """Return a model whose frozen norms are not the identity, and keep its activations small."""
    model = GeneralizedRCNN(cfg) if stock else DomainAdaptiveRCNN(cfg)
    for name, buffer in model.named_buffers():
        if name.endswith(("norm.weight", "norm.running_var")):
            buffer.uniform_(0.5, 1.0).mul_(0.3 if name.endswith("conv3.norm.weight") else 1)
        elif name.endswith(("norm.bias", "norm.running_mean")):
            buffer.normal_(0, 0.1)
    for name, parameter in model.named_parameters():
        # With zero biases, padding would lie exactly where ReLU is not differentiable.
        if ".vgg" in name and name.endswith("bias"):
            parameter.data.normal_(0, 0.01)
    if not stock:
        model.prepare()
    return model


def build_model_pair(cfg):
    """Return a `GeneralizedRCNN` and a `DomainAdaptiveRCNN` with the same detector weights."""
    stock_model = build_tiny_model(cfg, stock=True)
    adaptive_model = build_tiny_model(cfg)
    report = adaptive_model.load_state_dict(stock_model.state_dict(), strict=False)
    assert not report.unexpected_keys
    adaptive_model.prepare()
    return stock_model, adaptive_model


def make_mapped_record(height=64, width=96, domain=0, boxes=((4, 6, 30, 36), (32, 10, 60, 40))):
    """Return a mapped record of random pixels. Only a source record has "instances"."""
    record = {"image": torch.randint(256, (3, height, width), dtype=torch.uint8), "domain": domain}
    if domain == 0:
        record["instances"] = Instances(
            (height, width),
            gt_boxes=Boxes(torch.tensor(boxes, dtype=torch.float32).view(-1, 4)),
            gt_classes=torch.arange(len(boxes)) % 3,
            gt_masks=BitMasks(torch.rand(len(boxes), height, width) > 0.5),
        )
    return record


def make_batch():
    """Return a mapped source record and a mapped target record."""
    return [make_mapped_record(), make_mapped_record(domain=1)]


def make_detections(boxes, scores, class_ids):
    """Return `Instances` in an image of the default size of `make_mapped_record`."""
    return Instances(
        (64, 96),
        pred_boxes=Boxes(torch.tensor(boxes, dtype=torch.float32)),
        scores=torch.tensor(scores),
        pred_classes=torch.tensor(class_ids),
    )


def call_with_seed(function, *arguments):
    seed_all_rng(1)
    return function(*arguments)


def make_forward_pass(maps, sizes, domains, roi_images):
    """Return a `ForwardPass` of random leaf tensors, with 2 classes and 10 RoI channels.

    Args:
        maps: the (channels, stride) of each feature map, by name.
        sizes: the (height, width) of each image.
        domains: the domain of each image.
        roi_images: the image index of each RoI.
    """
    height, width = np.max(sizes, axis=0)
    features = {}
    specs = {}
    for name, (channels, stride) in maps.items():
        shape = len(sizes), channels, math.ceil(height / stride), math.ceil(width / stride)
        features[name] = torch.randn(shape, requires_grad=True)
        specs[name] = FeatureSpec(channels, stride, trainable=True)
    layout = DetectorOutputSpec(specs, tuple(maps), tuple(maps), roi_channels=10, roi_outputs=11)
    forward_pass = ForwardPass([], layout, torch.tensor(sizes), torch.tensor(domains), features)
    image_index = torch.tensor(roi_images, dtype=torch.int64)
    outputs = [torch.randn(len(roi_images), size, requires_grad=True) for size in (10, 3, 8)]
    boxes = torch.zeros(len(roi_images), 4)
    forward_pass.rois = RoIs(boxes, image_index, forward_pass.is_target[image_index], *outputs)
    return forward_pass


def _standardize_rows(rows):
    rows = rows - rows.mean(0)
    return rows / (rows.square().mean() + 1e-6).sqrt()


def _compute_logits(discriminator, rows):
    for layer in discriminator.hidden:
        rows = (rows @ layer.weight.T + layer.bias).relu()
    return rows @ discriminator.logit.weight[0] + discriminator.logit.bias


def compute_target_probability(discriminator, rows):
    """Return P(target) of each row, computed directly from the discriminator's weights."""
    if not discriminator.paper:
        rows = _standardize_rows(rows)
    return _compute_logits(discriminator, rows).sigmoid()


def compute_r1_penalty(discriminator, rows):
    """Return half the mean squared gradient norm of the logit. The papers have no penalty."""
    if discriminator.paper:
        return 0
    rows = _standardize_rows(rows).detach().requires_grad_()
    logits = _compute_logits(discriminator, rows)
    (gradient,) = torch.autograd.grad(logits.sum(), rows, create_graph=True)
    return gradient.square().sum(1).mean() / 2


def compute_bce(probability, label):
    return -(label * probability.log() + (1 - label) * (1 - probability).log())


def randomize_weights(method):
    """Give `method` weights large enough to expose a wrong formula, and disable dropout."""
    for parameter in method.parameters():
        fan_in = parameter.shape[-1 if parameter.dim() < 4 else 1]
        parameter.data.normal_(0, 1.5 / fan_in**0.5)
    return method.eval()


def run_training(cfg, resume=False):
    """Train as tools/train_net.py does, and return the final checkpoint."""
    seed_all_rng(cfg.SEED)
    run.train(cfg, resume)
    return torch.load(Path(cfg.OUTPUT_DIR, "model_final.pth"), weights_only=True)


def read_metrics(cfg):
    lines = Path(cfg.OUTPUT_DIR, "metrics.json").read_text().splitlines()
    return [json.loads(line) for line in lines]


def run_python(*arguments, check=True, fresh=False):
    """Run Python in a new process. A script is forked from a server, unless `fresh` is set."""
    command = [str(argument) for argument in arguments]
    if command[0].endswith(".py") and not fresh:
        process = run_script(command, ROOT)
    else:
        command.insert(0, sys.executable)
        process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if check:
        assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-4000:]
    return process


def write_config(cfg, directory):
    path = directory / "config_of_test.yaml"
    path.write_text(cfg.dump())
    return path


def write_edited_copy(labels, path, edit):
    """Copy the COCO file `labels` to `path`, with the same images, after `edit(content)`."""
    content = json.loads(Path(labels).read_text())
    edit(content)
    path.write_text(json.dumps(content))
    path.with_suffix("").symlink_to(Path(labels).with_suffix(""))
    return str(path)


def write_tiny_backbone(directory, architecture="test_vit"):
    """Save a small timm model with random weights, and return the name that loads it."""
    import timm  # imported on demand, since that takes seconds

    with use_seed(0):
        timm.models.save_for_hf(timm.create_model(architecture), directory, safe_serialization=True)
    return f"local-dir:{directory}"


def write_oracle_predictions(label_paths, path):
    """Write the annotations of several COCO files to `path`, as one file of predictions."""
    images = []
    annotations = []
    for label_path in label_paths:
        content = json.loads(Path(label_path).read_text())
        offset = max((image["id"] for image in images), default=0) + 1
        for image in content["images"]:
            file_name = f"{Path(label_path).stem}/{image['file_name']}"
            images.append({"id": image["id"] + offset, "file_name": file_name})
        for box in content["annotations"]:
            annotations.append(box | {"image_id": box["image_id"] + offset})
    path.write_text(json.dumps(content | {"images": images, "annotations": annotations}))
    return str(path)


def write_cityscapes(root, scenes=2):
    """Write a tree in the layout of the official downloads, with 64 x 128 images."""
    instance_ids = np.full((64, 128), 7, dtype=np.uint16)  # road
    instance_ids[10:40, 5:45] = 26000  # a car
    instance_ids[15:20, 60:70] = 26000  # a disconnected part of that car
    instance_ids[20:60, 80:100] = 24001  # a person
    instance_ids[45:60, 10:50] = 33  # a group of bicycles
    instance_ids[2:8, 100:120] = 29000  # a caravan, which is not an evaluated class
    instance_ids[30:40, 120] = 25000  # a rider one pixel wide
    pixels = np.random.default_rng(0).integers(256, size=(64, 128, 3), dtype=np.uint8)
    for split, city in (("train", "aachen"), ("train", "bochum"), ("val", "lindau")):
        for index in range(scenes):
            stem = f"{split}/{city}/{city}_{index:06d}_000019"
            files = {
                f"leftImg8bit/{stem}_leftImg8bit.png": pixels,
                f"gtFine/{stem}_gtFine_instanceIds.png": instance_ids,
                f"gtFine/{stem}_gtFine_labelIds.png": pixels[..., 0],
            }
            for beta in ("0.005", "0.01", "0.02"):
                files[f"leftImg8bit_foggy/{stem}_leftImg8bit_foggy_beta_{beta}.png"] = pixels // 2
            for name, content in files.items():
                path = root / "cityscapes" / name
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(content).save(path)
    return root / "cityscapes"


def write_video(path, frames, codec="libx264", pixels="yuv420p", rotation=0, **options):
    """Encode `frames`, which are RGB uint8 or grey uint16 arrays, in the pixel format `pixels`."""
    import av  # imported here, so that the CUDA tests run on a machine without it

    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, options)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = pixels
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            frame_format = "rgb24" if frame.ndim == 3 else "gray16le"
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, frame_format)))
        container.mux(stream.encode())
    return str(path)


def unload_module(name, monkeypatch):
    """Let a test import another file as `name`, and restore `sys.path` afterwards."""
    monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))


class LargestTensorMode(TorchDispatchMode):
    max_elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.max_elements = max(self.max_elements, result.numel())
        return result
