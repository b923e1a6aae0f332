import logging
import re
import shutil
from collections import Counter
from dataclasses import replace
from itertools import islice
from pathlib import Path

import detectron2.data.transforms as T
import numpy as np
import pytest
import torch
from detectron2.data import DatasetMapper
from helpers import write_edited_copy
from PIL import Image

from da_det import DomainMapper, SetupError, build_domain_train_loader
from da_det.data.domain_data import load_domain_data
from da_det.methods.restyle import Restyle

REPEAT_FACTOR = ["DATALOADER.SAMPLER_TRAIN", "RepeatFactorTrainingSampler"]


def load_batches(cfg, count, mapper=None, start_step=0):
    loader = build_domain_train_loader(cfg, mapper)
    loader.start_step = start_step
    return list(islice(loader, count))


def select_records(batches, domain):
    return [record for batch in batches for record in batch if record["domain"] == domain]


def list_file_names(batches, domain):
    return [Path(record["file_name"]).name for record in select_records(batches, domain)]


def stack_pixels(batches, domain):
    return torch.stack([record["image"] for record in select_records(batches, domain)])


@pytest.mark.parametrize(
    ("ratio", "batch_size", "domains"),
    [((1, 1), 4, [0, 0, 1, 1]), ((3, 1), 4, [0, 0, 0, 1]), ((2, 4), 3, [0, 1, 1])],
)
def test_batch_is_split_by_ratio(run_config, shapes, ratio, batch_size, domains):
    overrides = "DA.BATCH_RATIO", ratio, "SOLVER.IMS_PER_BATCH", batch_size
    for batch in load_batches(run_config(*overrides, "DATASETS.TARGET", [shapes.target]), 3):
        assert [record["domain"] for record in batch] == domains
        assert ["instances" in record for record in batch] == [domain == 0 for domain in domains]


def test_indivisible_batch_size_raises(run_config):
    with pytest.raises(SetupError, match=r"IMS_PER_BATCH is 3.*multiple of 2"):
        load_batches(run_config("SOLVER.IMS_PER_BATCH", 3), 1)


def test_ratio_is_ignored_without_target(run_config):
    (batch,) = load_batches(run_config("DATASETS.TARGET", [], "DA.BATCH_RATIO", (1, 0)), 1)
    assert [record["domain"] for record in batch] == [0] * 4


@pytest.mark.parametrize("seed", [0, -1])
def test_datasets_of_equal_size_are_shuffled_independently(run_config, seed):
    batches = load_batches(run_config("SEED", seed, "DA.METHODS", ["maf"]), 10)
    source = list_file_names(batches, 0)
    target = list_file_names(batches, 1)
    assert source != target
    assert source[:10] != source[10:]
    assert set(Counter(source).values()) == set(Counter(target).values()) == {2}


@pytest.mark.parametrize(("methods", "factor"), [(["mean_teacher"], 3), (["maf"], 1)])
def test_repeat_factor_is_square_root_of_class_ratio(run_config, shapes, tmp_path, methods, factor):
    def make_classes_9_to_1(content):
        boxes = {box["image_id"]: box for box in content["annotations"]}
        content["annotations"] = [
            box | {"category_id": 2 if image_id == 1 else 1} for image_id, box in boxes.items()
        ]

    source = write_edited_copy(shapes.source, tmp_path / "rare.json", make_classes_9_to_1)
    cfg = run_config("DATASETS.TRAIN", [source], "DA.METHODS", methods)
    counts = Counter(list_file_names(load_batches(cfg, 30), 0))
    assert counts["00001.png"] == factor * counts["00002.png"]


@pytest.mark.parametrize(
    ("overrides", "is_oversampled"),
    [
        (["DA.METHODS", ["maf"], *REPEAT_FACTOR, "DATALOADER.REPEAT_THRESHOLD", 0.9], True),
        (["DA.METHODS", ["maf"], "DA.REPEAT_RARE_CLASSES", True], True),
        (["DA.METHODS", ["mean_teacher"], "DA.REPEAT_RARE_CLASSES", False], False),
    ],
)
def test_config_overrides_rare_class_oversampling(
    overrides, is_oversampled, run_config, shapes, tmp_path
):
    def make_one_class_rare(content):
        for box in content["annotations"]:
            box["category_id"] = 2 if box["image_id"] == 1 else 1

    source = write_edited_copy(shapes.source, tmp_path / "rare.json", make_one_class_rare)
    cfg = run_config("DATASETS.TRAIN", [source], *overrides)
    counts = Counter(list_file_names(load_batches(cfg, 30), 0))
    assert (counts["00001.png"] > 2 * counts["00002.png"]) == is_oversampled


def test_targets_alternate(run_config, shapes):
    cfg = run_config("DATASETS.TARGET", [shapes.target, shapes.test], "SOLVER.IMS_PER_BATCH", 2)
    assert [batch[1]["domain"] for batch in load_batches(cfg, 4)] == [1, 2, 1, 2]


def test_labelled_target_records_keep_labels_and_domain(run_config, shapes):
    targets = [shapes.target, shapes.test]
    cfg = run_config("DATASETS.TARGET", targets, "DA.LABELLED.SET", shapes.test)
    data = load_domain_data(cfg)
    labelled = [record | {"domain": 2} for record in data.labelled_training]
    loader = build_domain_train_loader(cfg, data=replace(data, labelled_training=labelled))
    batch = next(iter(loader))
    assert [record["domain"] for record in batch] == [0, 0, 2, 1]
    assert ["instances" in record for record in batch] == [True, True, True, False]


def test_batch_depends_only_on_seed_and_step(run_config):
    expected = load_batches(run_config(), 6)
    resumed = load_batches(run_config("DATALOADER.NUM_WORKERS", 2), 2, start_step=4)
    for domain in (0, 1):
        assert torch.equal(stack_pixels(resumed, domain), stack_pixels(expected[4:], domain))
    source_only = load_batches(run_config("DATASETS.TARGET", [], "SOLVER.IMS_PER_BATCH", 2), 6)
    assert torch.equal(stack_pixels(source_only, 0), stack_pixels(expected, 0))
    other_seed = load_batches(run_config("SEED", 1), 6)
    assert not torch.equal(stack_pixels(other_seed, 0), stack_pixels(expected, 0))


def test_loading_preserves_global_random_state(run_config):
    torch_state = torch.get_rng_state()
    numpy_state = np.random.get_state()[1].copy()
    load_batches(run_config(), 2)
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert np.array_equal(np.random.get_state()[1], numpy_state)


@pytest.mark.parametrize("mapper_class", [DatasetMapper, DomainMapper])
def test_both_domains_get_custom_augmentation(run_config, mapper_class):
    cfg = run_config()
    mapper = mapper_class(cfg, True, augmentations=[T.RandomCrop("absolute", (20, 30))])
    batches = load_batches(cfg, 2, mapper)
    assert stack_pixels(batches, 0).shape == stack_pixels(batches, 1).shape == (4, 3, 20, 30)


def test_custom_mapper_gets_no_target_labels():
    def count_boxes(record):
        return {"num_boxes": len(record.pop("annotations"))}

    record = {"file_name": "a.png", "annotations": [{"bbox": [0, 0, 5, 5]}]}
    assert DomainMapper(count_boxes)(record | {"domain": 1}) == {"num_boxes": 0, "domain": 1}
    assert DomainMapper(count_boxes)(record) == {"num_boxes": 1, "domain": 0}


def test_mapper_may_skip_some_images_but_not_all(run_config):
    cfg = run_config()
    mapper = DatasetMapper(cfg, True)

    def skip_first_image(record):
        return None if "00001" in record["file_name"] else mapper(record)

    names = list_file_names(load_batches(cfg, 10, skip_first_image), 0)
    assert len(names) == 20
    assert "00001.png" not in names
    with pytest.raises(SetupError, match="None for images without boxes"):
        load_batches(cfg, 1, lambda record: mapper(record) if record["annotations"] else None)


@pytest.mark.parametrize(
    ("scale", "offset", "is_valid"),
    [(1.0, 0, True), (1 / 255, 0, False), (257.0, 0, False), (1 / 64, -2, False)],
)
def test_float_pixel_range_is_checked_over_dataset(scale, offset, is_valid, run_config):
    cfg = run_config()
    mapper = DatasetMapper(cfg, True)

    def convert_to_float(record):
        mapped = mapper(record)
        pixels = mapped["image"].float()
        if "00001" in record["file_name"]:  # nearly black, with values from 0 to 1
            pixels /= 255
        return mapped | {"image": pixels * scale + offset}

    batches = load_batches(cfg, 5, convert_to_float)
    if is_valid:
        assert all(Restyle().change_batch(batch) for batch in batches)
    else:
        with pytest.raises(SetupError, match="need 0 to 255"):
            Restyle().change_batch(batches[0])


@pytest.fixture
def crowd_source(shapes, tmp_path):
    """The source, in which the first image has only crowd regions."""

    def mark_crowds(content):
        for box in content["annotations"]:
            box["iscrowd"] = int(box["image_id"] == 1)

    return write_edited_copy(shapes.source, tmp_path / "crowds.json", mark_crowds)


@pytest.mark.parametrize(
    ("overrides", "has_boxes"),
    [((), [False]), (("DA.TRAIN_ON_CROWDS", True), [True]), (("DA.KEEP_EMPTY_IMAGES", False), [])],
)
def test_images_without_objects_are_kept_by_default(run_config, crowd_source, overrides, has_boxes):
    batches = load_batches(run_config("DATASETS.TRAIN", [crowd_source], *overrides), 5)
    records = [record for record in select_records(batches, 0) if record["image_id"] == 1]
    assert [len(record["instances"]) > 0 for record in records] == has_boxes


def test_recomputing_boxes_accepts_images_without_masks(run_config, crowd_source):
    cfg = run_config("MODEL.MASK_ON", True, "DATASETS.TRAIN", [crowd_source])
    mapper = DatasetMapper(cfg, True, recompute_boxes=True)  # as INPUT.CROP sets
    batches = load_batches(cfg, 5, mapper)
    source = select_records(batches, 0)
    assert [record["image_id"] for record in source if len(record["instances"]) == 0] == [1]
    assert not any("instances" in record for record in select_records(batches, 1))


def test_unreadable_image_is_skipped_in_target_and_named_in_source(run_config, shapes, tmp_path):
    shutil.copytree(shapes.target_directory, tmp_path / "dataset")
    shutil.copy(shapes.target, tmp_path / "dataset.json")
    path = tmp_path / "dataset" / "00003.png"
    path.write_bytes(path.read_bytes()[:300])
    cfg = run_config("DATASETS.TARGET", [str(tmp_path / "dataset")])
    names = list_file_names(load_batches(cfg, 5), 1)
    assert len(names) == 10
    assert "00003.png" not in names
    with pytest.raises(SetupError, match=r"00003.png.*truncated"):
        load_batches(run_config("DATASETS.TRAIN", [str(tmp_path / "dataset.json")]), 5)


@pytest.mark.parametrize("is_custom_mapper", [False, True])
@pytest.mark.parametrize("size", [(1000, 1), (20000, 10), (2, 300)])
def test_thin_target_image_is_named_and_skipped(
    size, is_custom_mapper, run_config, shapes, tmp_path, caplog, monkeypatch
):
    shutil.copytree(shapes.target_directory, tmp_path / "dataset")
    Image.new("RGB", size).save(tmp_path / "dataset" / "thin.png")
    cfg = run_config("DATASETS.TARGET", [str(tmp_path / "dataset")], "INPUT.MAX_SIZE_TRAIN", 64)
    mapper = DatasetMapper(cfg, True).__call__ if is_custom_mapper else None
    monkeypatch.setattr(logging.getLogger("detectron2"), "propagate", True)
    names = list_file_names(load_batches(cfg, 6, mapper), 1)
    assert len(names) == 12
    assert "thin.png" not in names
    assert re.search(r"thin\.png.*Skipping", caplog.text)


def test_run_length_masks_need_bitmask_format(run_config, shapes, tmp_path):
    def encode_masks(content):
        for box in content["annotations"]:
            box["segmentation"] = {"size": [64, 64], "counts": [64, 128, 64 * 61]}

    source = write_edited_copy(shapes.source, tmp_path / "rle.json", encode_masks)
    overrides = ("MODEL.MASK_ON", True, "DATASETS.TRAIN", [source])
    with pytest.raises(SetupError, match="MASK_FORMAT bitmask"):
        load_batches(run_config(*overrides), 1)
    (batch,) = load_batches(run_config(*overrides, "INPUT.MASK_FORMAT", "bitmask"), 1)
    assert batch[0]["instances"].gt_masks.tensor[0].sum() == 128
