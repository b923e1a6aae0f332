"""Which labels may measure a model."""

import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from detectron2.structures import BoxMode
from PIL import Image

from da_det import SetupError
from da_det.data.images.hashing import compute_image_fingerprints
from da_det.selection.active_learning import build_prelabels
from da_det.selection.label_checks import (
    are_labels_unedited,
    check_labels_edited,
    exclude_training_images,
    record_prelabels,
)
from da_det.structures import BoxTable

CLASS_NAMES = ["RBC", "WBC"]
NUM_IMAGES = 8
SIZE = 160


@pytest.fixture
def images(tmp_path):
    (tmp_path / "suggested").mkdir()
    generator = np.random.default_rng(0)
    records = []
    for index in range(2 * NUM_IMAGES):
        pixels = generator.integers(256, size=(10, 10, 3), dtype=np.uint8)
        path = tmp_path / "suggested" / f"{index}.png"
        Image.fromarray(pixels).resize((SIZE, SIZE), Image.Resampling.BICUBIC).save(path)
        records.append({"file_name": str(path), "width": SIZE, "height": SIZE})
    return records


def make_detections(seed):
    """Four boxes in each image but the last, which has none."""
    generator = np.random.default_rng(seed)
    rows = []
    for index in range(NUM_IMAGES - 1):
        for column in range(4):
            left, top = np.array([column / 4, index / 10]) + generator.uniform(0, 0.05, 2)
            box = [left, top, left + 0.19, top + 0.19]
            rows.append([index, column % 2, generator.uniform(0.3, 1), *box])
    return BoxTable.from_rows(rows)


def attach_labels(records, table, convert=float):
    """Return the first records with `table` as XYWH labels, each value passed to `convert`."""
    labelled = []
    for record, boxes in zip(records, table.split_by_image(NUM_IMAGES), strict=False):
        annotations = []
        for class_id, corners in zip(boxes.label.tolist(), boxes.boxes * SIZE, strict=True):
            box = [convert(float(x)) for x in (*corners[:2], *(corners[2:] - corners[:2]))]
            annotations.append(
                {"bbox": box, "bbox_mode": BoxMode.XYWH_ABS, "category_id": class_id}
            )
        labelled.append(record | {"annotations": annotations})
    return labelled


@pytest.fixture
def prelabels(images, tmp_path):
    table = make_detections(0)
    tables = table.split_by_image(NUM_IMAGES)
    record_prelabels(tmp_path / "suggested", images[:NUM_IMAGES], tables, CLASS_NAMES)
    return table


def save_as_jpeg(records, directory):
    directory.mkdir(parents=True)
    copies = []
    for index, record in enumerate(records):
        path = directory / f"export_{index}.jpg"
        Image.open(record["file_name"]).save(path, quality=80)
        copies.append(record | {"file_name": str(path)})
    return copies


EDITS = {
    "deletion": lambda table: table[1:],
    "addition": lambda table: BoxTable.cat([table, replace(table[:1], image=torch.tensor([7]))]),
    "new class": lambda table: BoxTable.cat(
        [replace(table[:1], label=table.label[1:2]), table[1:]]
    ),
    "move": lambda table: BoxTable.cat(
        [replace(table[:1], boxes=table.boxes[:1] + 0.02), table[1:]]
    ),
}


@pytest.mark.parametrize("convert", [float, round, math.floor])
def test_unedited_prelabels_are_recognised_after_an_export(images, prelabels, tmp_path, convert):
    records = save_as_jpeg(attach_labels(images, prelabels, convert), tmp_path / "other/export")
    assert are_labels_unedited(records[::-1], CLASS_NAMES)
    with pytest.raises(SetupError, match=r"export\.json.*Correct them first"):
        check_labels_edited(records, CLASS_NAMES, ["export.json"])


def test_record_beside_the_output_replaces_the_cache(images, prelabels, tmp_path):
    shutil.rmtree(tmp_path / "cache/da_det/prelabels")
    records = save_as_jpeg(attach_labels(images, prelabels), tmp_path / "other/export")
    assert not are_labels_unedited(records, CLASS_NAMES)
    assert are_labels_unedited(records, CLASS_NAMES, [tmp_path / "suggested/export.json"])


def test_prelabels_are_recognised_under_another_class_order(images, prelabels):
    records = attach_labels(images, replace(prelabels, label=1 - prelabels.label))
    assert are_labels_unedited(records, CLASS_NAMES[::-1])


@pytest.mark.parametrize("edit", EDITS)
def test_single_edit_is_recognised(images, prelabels, edit):
    records = attach_labels(images, EDITS[edit](prelabels))
    assert not are_labels_unedited(records, CLASS_NAMES, detections=[prelabels.sort_by_score()[:9]])


def test_unedited_batch_is_recognised_among_other_labels(images, prelabels):
    corrected = attach_labels(images[NUM_IMAGES:], make_detections(1))
    unedited = attach_labels(images, prelabels)
    assert are_labels_unedited(corrected + unedited, CLASS_NAMES)
    assert not are_labels_unedited(corrected + unedited[:1], CLASS_NAMES)


@pytest.mark.parametrize("edit", [None, *EDITS])
def test_model_predictions_are_recognised_without_a_record(images, edit):
    detections = make_detections(0).sort_by_score()
    labels = detections[detections.score > torch.tensor([0.5, 0.7])[detections.label]]
    records = attach_labels(images, EDITS[edit](labels) if edit else labels, round)
    tables = [make_detections(1), detections]
    assert are_labels_unedited(records, CLASS_NAMES, detections=tables) == (edit is None)


def test_merged_prelabels_are_recognised_without_a_record(images):
    tables = [make_detections(0), make_detections(1)]
    per_image = [table.split_by_image(NUM_IMAGES) for table in tables]
    labels = BoxTable.cat(map(build_prelabels, *per_image))
    assert are_labels_unedited(attach_labels(images, labels), CLASS_NAMES, detections=tables)
    assert not are_labels_unedited(
        attach_labels(images, labels[1:]), CLASS_NAMES, detections=tables
    )


def test_recompressed_training_images_are_excluded(images, tmp_path):
    copies = save_as_jpeg(images, tmp_path / "copies")
    assert exclude_training_images(copies, compute_image_fingerprints(images[:3])) == copies[3:]
