"""A tiny detector of each family in `da_det.DETECTORS`, and inference by its own library."""

from pathlib import Path
from types import SimpleNamespace

import detectron2
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import LazyConfig, get_cfg, instantiate
from detectron2.data.detection_utils import read_image
from detectron2.engine import DefaultPredictor
from detectron2.modeling import META_ARCH_REGISTRY, RetinaNet
from detectron2.utils import comm
from helpers import ROOT, make_tiny_config
from PIL import Image

from da_det import DomainAdaptiveTrainer
from da_det.config import flatten_config
from da_det.detectors.yolo import import_ultralytics
from da_det.engine.run import load_config
from da_det.models.builder import build_model, load_detector

CLASSES = ["disc", "square", "triangle"]
MODEL_ZOO = Path(detectron2.__file__).with_name("model_zoo") / "configs"
# Prefixes of the keys of the tiny R-CNN's config that apply to every family.
_SHARED_PREFIXES = (
    *("INPUT.MIN", "SOLVER.MAX_ITER", "SOLVER.STEPS", "SOLVER.WARMUP_ITERS", "DATALOADER.NUM"),
    *("MODEL.DEVICE", "SEED", "DA.MEAN_TEACHER", "DA.SURVEY", "DA.SELECTION.IM", "DA.DIV"),
)
_BACKBONE_PREFIXES = (
    *("MODEL.RESNETS.STEM", "MODEL.RESNETS.RES2", "MODEL.RESNETS.WIDTH", "MODEL.FPN.OUT"),
)
_RETINANET_OVERRIDES = [
    *("MODEL.RETINANET.NUM_CLASSES", 3, "MODEL.RETINANET.NUM_CONVS", 1),
    *("MODEL.RETINANET.PRIOR_PROB", 0.45, "MODEL.RETINANET.TOPK_CANDIDATES_TEST", 5),
    *("MODEL.PIXEL_STD", [58.0] * 3, "DATASETS.TRAIN", [], "DATASETS.TEST", []),
]

_LAZY_CONFIG = """
import runpy
import detectron2.data.transforms as T
from detectron2.config import LazyCall as L
from detectron2.data import DatasetMapper
from detectron2.layers import ShapeSpec
from omegaconf import OmegaConf

model = runpy.run_path({path!r})["model"]
model.update(num_classes=3, test_topk_candidates=5)
model.backbone.update(in_features=["res2"], out_channels=8)
model.backbone.bottom_up.update(out_features=["res2"], freeze_at=1)
model.head.update(conv_dims=[8], prior_prob=0.5)
model.head.input_shape = [ShapeSpec(channels=8)]
optimizer = runpy.run_path({path!r})["optimizer"]
optimizer._target_ = "torch.optim.AdamW"
del optimizer.momentum
dataloader = OmegaConf.create()
for name in ("train", "test"):
    resize = L(T.ResizeShortestEdge)(short_edge_length=64, max_size=99)
    mapper = L(DatasetMapper)(is_train=name == "train", augmentations=[resize], image_format="RGB")
    dataloader[name] = {{"mapper": mapper}}
"""


@META_ARCH_REGISTRY.register()
class OpaqueArchitecture(torch.nn.Module):
    """Follows Detectron2's conventions for inputs and outputs, and exposes no submodule."""

    def __init__(self, cfg):
        super().__init__()
        self.inner = RetinaNet(cfg)

    def forward(self, batch):
        return self.inner(batch)


def get_tiny_overrides(*extra_prefixes):
    """Return KEY VALUE pairs that make a run of any family small."""
    overrides = []
    for key, value in flatten_config(make_tiny_config("fpn")).items():
        if key.startswith(_SHARED_PREFIXES + extra_prefixes):
            overrides += [key, value]
    return overrides


def write_detr(directory):
    import transformers as hf

    config = hf.DetrConfig(
        backbone_config=hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]),
        d_model=16,
        encoder_ffn_dim=16,
        decoder_ffn_dim=16,
        encoder_layers=1,
        decoder_layers=1,
        num_queries=8,
        id2label=dict(enumerate(CLASSES)),
    )
    model = hf.DetrForObjectDetection(config)
    model.class_labels_classifier.bias.data[0] = 3  # so that it has confident detections
    model.save_pretrained(directory)
    hf.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 99}).save_pretrained(directory)
    return str(directory)


def build_yolo(name="yolov8n.yaml", class_names=CLASSES, channels=3, class_bias=-2.0):
    """Return a narrow random model whose outputs depend on its input."""
    tasks = import_ultralytics().nn.tasks
    definition = tasks.yaml_model_load(name) | {"scale": "n", "scales": {"n": [0.1, 0.125, 1024]}}
    model = tasks.DetectionModel(definition, channels, len(class_names), verbose=False)
    model.names = dict(enumerate(class_names))
    with torch.no_grad():
        for key, value in model.model[-1].named_parameters():
            if "cv3" in key and key.endswith(".2.bias"):
                value.fill_(class_bias)
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
                module.weight.fill_(0.5)
        model(torch.rand(4, channels, 96, 96))
    return model.eval()


def predict_with_ultralytics(checkpoint_path, image_path):
    model = import_ultralytics().YOLO(str(checkpoint_path))
    num_threads = torch.get_num_threads()  # its predictor would use every core from here on
    model.add_callback("on_predict_start", lambda _: torch.set_num_threads(num_threads))
    return model.predict(str(image_path), conf=0.05, verbose=False)[0].boxes.data


def write_model(family, directory):
    """Write an untrained detector of `family`, and return its `config` and `overrides`."""
    directory.mkdir(parents=True)
    torch.manual_seed(0)
    match family:
        case "hugging_face":
            return SimpleNamespace(config=write_detr(directory), overrides=get_tiny_overrides())
        case "ultralytics":
            config = directory / "best.pt"
            torch.save({"model": build_yolo(class_bias=-0.3), "train_args": {"imgsz": 64}}, config)
            return SimpleNamespace(config=str(config), overrides=get_tiny_overrides())
        case "rcnn":
            config = directory / "rcnn.yaml"
            config.write_text(make_tiny_config("fpn").dump())
            overrides = []
        case "lazy_config":
            config = directory / "fcos.py"
            config.write_text(_LAZY_CONFIG.format(path=str(ROOT / "benchmarks/fcos.py")))
            overrides = get_tiny_overrides()
        case "dense" | "detectron2":
            config = MODEL_ZOO / "Base-RetinaNet.yaml"
            overrides = get_tiny_overrides(*_BACKBONE_PREFIXES) + _RETINANET_OVERRIDES
            if family == "detectron2":
                overrides += ["MODEL.META_ARCHITECTURE", "OpaqueArchitecture"]
                overrides += ["MODEL.ROI_HEADS.NUM_CLASSES", 3]
        case _:
            raise NotImplementedError(f"Add a tiny detector of the family {family} here.")
    model = build_model(load_config(config, [*overrides, "DA.METHODS", []]))
    weights_path = directory / "start.pth"
    torch.save({"model": model.state_dict(), "classes": CLASSES}, weights_path)
    overrides += ["MODEL.WEIGHTS", str(weights_path)]
    return SimpleNamespace(config=str(config), overrides=overrides)


def build_detector(family, directory):
    """Write an untrained detector of `family`, and load it."""
    model = write_model(family, directory)
    return load_detector(load_config(model.config, model.overrides))


@torch.no_grad()
def run_native_inference(family, config, directory, image_path):
    """Return the boxes and scores from the model in `directory`, without da_det."""
    if family == "hugging_face":
        import transformers as hf

        processor = hf.AutoImageProcessor.from_pretrained(directory)
        model = hf.AutoModelForObjectDetection.from_pretrained(directory)
        image = Image.open(image_path)
        outputs = model(**processor(images=image, return_tensors="pt"))
        (result,) = processor.post_process_object_detection(outputs, 0.05, [image.size[::-1]])
        return result["boxes"], result["scores"]
    if family == "ultralytics":
        rows = predict_with_ultralytics(f"{directory}/model.pt", image_path)
        return rows[:, :4], rows[:, 4]
    if family == "lazy_config":
        lazy_config = LazyConfig.load(config)
        model = instantiate(lazy_config.model).eval()
        DetectionCheckpointer(model).load(f"{directory}/model.pth")
        record = instantiate(lazy_config.dataloader.test.mapper)({"file_name": image_path})
        detections = model([record])[0]["instances"]
    else:
        cfg = get_cfg()
        cfg.merge_from_file(f"{directory}/config.yaml")
        cfg.merge_from_list(["MODEL.WEIGHTS", f"{directory}/model.pth", "MODEL.DEVICE", "cpu"])
        detections = DefaultPredictor(cfg)(read_image(image_path, "BGR"))["instances"]
    return detections.pred_boxes.tensor, detections.scores


def train_and_gather_weights(configs):
    """In each process of a group, train each config. Return, per config, each process's weights."""
    results = []
    for cfg in configs:
        trainer = DomainAdaptiveTrainer(cfg)
        trainer.resume_or_load(resume=False)
        trainer.train()
        parameters = trainer.adaptive.named_parameters()
        results.append(comm.all_gather({name: value.detach() for name, value in parameters}))
    return results
