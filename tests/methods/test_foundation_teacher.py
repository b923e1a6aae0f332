"""The foundation teacher, on a tiny backbone with random weights."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from detectron2.structures import BitMasks, Boxes, Instances
from helpers import read_metrics, run_training, write_tiny_backbone
from torch.testing import assert_close

from da_det import SetupError
from da_det.data.domain_data import load_domain_data
from da_det.data.images.hashing import match_fingerprints
from da_det.data.images.synthetic import write_shapes
from da_det.domain_shift.types import Shift, Survey
from da_det.engine.jobs import MethodJobs
from da_det.evaluation.inference import build_ground_truth_table
from da_det.evaluation.matching import Matches
from da_det.methods.foundation_teacher import (
    CACHE_DIRECTORY_NAME,
    check_foundation_teacher,
    measure_foundation_teacher_cost,
)
from da_det.methods.foundation_teacher.backbone import FrozenBackbone
from da_det.methods.foundation_teacher.head import build_targets, decode_detections
from da_det.methods.foundation_teacher.labeling import TargetLabeller
from da_det.methods.foundation_teacher.views import ImageReader, PatchScale, sample_crop
from da_det.models.builder import load_detector

METHODS = ("DA.METHODS", ["mean_teacher", "foundation_teacher"])
PREFIX = "DA.FOUNDATION_TEACHER."


def make_labelled_image(boxes, size=(256, 256)):
    pixels = torch.zeros(3, *size)
    for left, top, right, bottom in boxes:
        pixels[:, top:bottom, left:right] = 255
    class_ids = torch.zeros(len(boxes), dtype=torch.long)
    instances = Instances(size, gt_boxes=Boxes(torch.tensor(boxes).float()), gt_classes=class_ids)
    return {"image": pixels, "instances": instances}


def run_job(cfg, data):
    """Run the job, and return the cached entries of each teacher that it newly trained."""
    directory = Path(cfg.OUTPUT_DIR, CACHE_DIRECTORY_NAME)
    earlier_paths = set(directory.glob("*.pth"))
    MethodJobs(cfg, data, cfg.OUTPUT_DIR).run(lambda: load_detector(cfg), Survey)
    return [torch.load(path) for path in set(directory.glob("*.pth")) - earlier_paths]


def test_targets_of_tiny_and_large_objects_decode_to_their_boxes():
    boxes = torch.tensor([[2.1, 2.2, 2.5, 2.7], [8.0, 5.0, 39.0, 28.0]])
    targets = build_targets(boxes, torch.tensor([1, 0]), 2, (30, 40))
    assert targets.box_weights[:5, :5].sum() == pytest.approx(1)
    assert targets.box_weights.sum() == pytest.approx(2)
    detections = decode_detections(targets.heat_map.permute(2, 0, 1).logit(1e-6), targets.boxes, 7)
    detections = detections[detections.label.argsort(descending=True)]
    assert detections.label.tolist() == [1, 0]
    assert_close(detections.score, torch.ones(2), atol=1e-3, rtol=0)
    assert_close(detections.boxes * torch.tensor([40, 30, 40, 30]), boxes, atol=0.05, rtol=0)


def test_crop_labels_follow_pixels():
    record = make_labelled_image([[150, 60, 180, 100]], size=(200, 400))
    num_labelled_crops = 0
    for _ in range(40):
        pixels, labels = sample_crop(record, patch_size=8, allows_flip=True)
        if len(labels):
            num_labelled_crops += 1
            expected = BitMasks(pixels[:1] > 127).get_bounding_boxes()
            expected.scale(*(labels.image_size[axis] / pixels.shape[1 + axis] for axis in (1, 0)))
            assert_close(labels.gt_boxes.tensor, expected.tensor, atol=0.01, rtol=0)
    assert num_labelled_crops > 25


@pytest.mark.parametrize(
    ("object_size", "target_scale", "expected_grid_side"),
    [(18, 1.0, 21), (18, 0.75, 28), (3, 1.0, 32), (200, 1.0, 16)],
    ids=["small", "smaller in target", "capped", "large"],
)
def test_patch_size_follows_object_size(object_size, target_scale, expected_grid_side):
    record = make_labelled_image([[0, 0, object_size, object_size]])
    survey = Survey([Shift(scale=target_scale)])
    scale = PatchScale.from_samples([record], [256 * 256], survey, max_patches=1024)
    assert scale.get_grid_size(record["image"], scale.targets[0]) == (expected_grid_side,) * 2
    assert scale.targets[0] / scale.source == pytest.approx(target_scale)


def test_images_are_rgb_for_any_input_format(run_config):
    record = load_domain_data(run_config()).source[0]
    rgb, bgr = (
        ImageReader(run_config("INPUT.FORMAT", name)).read_pixels(record) for name in ("RGB", "BGR")
    )
    assert_close(bgr, rgb)


@pytest.mark.parametrize("architecture", ["test_vit", "test_convnext"])
def test_backbone_gives_features_on_requested_grid(architecture, tmp_path):
    backbone = FrozenBackbone(write_tiny_backbone(tmp_path, architecture), "cpu")
    patches, detail = backbone.extract_features(255 * torch.rand(3, 50, 70), (5, 7))
    assert patches.shape == (5, 7, backbone.num_channels)
    assert detail.shape == (40, 56)
    assert patches.nbytes + detail.nbytes == 35 * backbone.bytes_per_patch


@pytest.mark.slow
def test_teacher_learns_to_locate_objects(run_config, tmp_path):
    source = str(write_shapes(tmp_path / "source", 60, hazy=False, seed=3))
    target = str(write_shapes(tmp_path / "target", 15, hazy=False, seed=4))
    datasets = ("DATASETS.TRAIN", [source], "DATASETS.TARGET", [target], "DATASETS.TEST", [target])
    cfg = run_config(*METHODS, *datasets, PREFIX + "STEPS", 80, PREFIX + "MAX_PATCHES", 64)
    data = load_domain_data(cfg)
    (detections,) = TargetLabeller(cfg, data, Survey()).label_targets().targets
    ground_truth = build_ground_truth_table(data.test_sets[target].records)
    tables = (replace(table, label=0 * table.label) for table in (detections, ground_truth))
    assert Matches.from_tables(*tables).compute_mean_ap50() > 50


def test_teacher_depends_only_on_its_training_labels(run_config, shapes):
    cfg = run_config(*METHODS, "DA.SELECTION.LABELLED", shapes.test)
    data = load_domain_data(cfg)
    first, second, third = data.labelled
    fold = replace(data, labelled_training=[first, second])
    (cached,) = run_job(cfg, fold)
    assert match_fingerprints(data.labelled, cached["labelled_digests"]) == [True, True, False]

    assert run_job(cfg, replace(fold, labelled=[third | {"annotations": []}])) == []
    (other,) = run_job(cfg, replace(data, labelled_training=[first, third]))
    assert match_fingerprints(data.labelled, other["labelled_digests"]) == [True, False, True]
    edited = replace(data, labelled_training=[first, second | {"annotations": []}])
    assert len(run_job(cfg, edited)) == 1


def test_target_annotations_do_not_change_teacher(run_config, shapes, tmp_path):
    detections = []
    for target in (shapes.target, shapes.target_directory):
        cfg = run_config(*METHODS, "DATASETS.TARGET", [target])
        labeller = TargetLabeller(cfg, load_domain_data(cfg), Survey())
        labeller.label_targets()
        detections.append(labeller.detector.head.state_dict())
    assert_close(*detections, atol=0, rtol=0)


def test_work_grows_with_run_length_within_memory_bound(run_config):
    cfg = run_config(*METHODS, PREFIX + "STEPS", 0, PREFIX + "CACHE_MB", 200)
    data = load_domain_data(cfg)
    data = replace(data, targets=[replace(data.targets[0], records=data.targets[0].records * 5000)])
    labeller = TargetLabeller(cfg, data, Survey())
    short, long = (
        labeller.build_schedule(num_steps, labeller.scale) for num_steps in (2000, 20000)
    )
    assert long.num_target_images[0] == pytest.approx(10 * short.num_target_images[0], rel=0.01)
    crop_bytes = 22 * 22 * labeller.detector.backbone.bytes_per_patch
    assert 199 * 2**20 < long.num_source_crops * crop_bytes <= 200 * 2**20
    estimate_seconds = measure_foundation_teacher_cost(cfg, data, Survey())
    assert 0 < estimate_seconds(2000) < estimate_seconds(20000)


def test_student_trains_on_cached_labels_without_backbone(run_config, shapes, tmp_path):
    name = write_tiny_backbone(tmp_path / "backbone")
    cfg = run_config(*METHODS, PREFIX + "BACKBONE", name, PREFIX + "TARGET_IMAGES", 4)
    (cached,) = run_job(cfg, load_domain_data(cfg))
    assert len(cached["target_indices"][0]) == 4
    (path,) = Path(cfg.OUTPUT_DIR, CACHE_DIRECTORY_NAME).glob("*.pth")
    torch.save(cached | {"reliability": [1.0] * 3}, path)  # the initial model here is random
    (tmp_path / "backbone" / "model.safetensors").unlink()

    checkpoint = run_training(cfg)
    logged = {name for row in read_metrics(cfg) for name in row}
    assert "loss_foundation_cls" in logged
    assert "loss_target_cls" not in logged
    assert not any("Foundation" in key for key in checkpoint["model"])


def test_unreachable_hub_raises(run_config):
    cfg = run_config(*METHODS, PREFIX + "BACKBONE", "test_vit.r160_in1k")
    data = load_domain_data(cfg)
    for function in (check_foundation_teacher, run_job):
        with pytest.raises(SetupError, match=r"Cannot download .* timm/test_vit\.r160_in1k"):
            function(cfg, data)
    assert check_foundation_teacher(run_config(*METHODS), data) == ""


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((PREFIX + "BACKBONE", "no_such_model"), "'no_such_model', for which timm has no"),
        ((PREFIX + "BACKBONE", "local-dir:missing"), "Cannot load .*missing"),
        ((PREFIX + "MAX_PATCHES", 0), "MAX_PATCHES must be at least 9; got 0"),
        (("INPUT.FORMAT", "YUV-BT.601"), "INPUT.FORMAT .* got YUV"),
    ],
)
def test_invalid_setting_raises(overrides, message, run_config):
    cfg = run_config(*METHODS, *overrides)
    with pytest.raises(SetupError, match=message):
        run_job(cfg, load_domain_data(cfg))


def test_source_without_image_sizes_disables_teacher(run_config):
    cfg = run_config(*METHODS)
    data = load_domain_data(cfg)
    data = replace(data, training_source=[{"file_name": "image.png", "annotations": []}])
    with pytest.raises(SetupError, match="each source image's size"):
        check_foundation_teacher(cfg, data)
    with pytest.raises(SetupError, match='needs "width"'):
        run_job(cfg, data)
