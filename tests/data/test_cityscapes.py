import shutil
from pathlib import Path

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from scenes import load_labelled

from da_det import SetupError
from da_det.data.datasets import read_dataset
from da_det.data.formats import cityscapes as reader


def get_boxes(name, index=0):
    classes = MetadataCatalog.get(name).thing_classes
    annotations = DatasetCatalog.get(name)[index]["annotations"]
    assert all(box.get("is_group", False) == box["iscrowd"] for box in annotations)
    return sorted((classes[box["category_id"]], box["bbox"], box["iscrowd"]) for box in annotations)


@pytest.mark.parametrize(
    ("variant", "suffixes"),
    [
        ("cityscapes_detection", {"leftImg8bit.png"}),
        ("foggy_cityscapes", {"0.02.png"}),
        ("foggy_cityscapes_all", {"0.005.png", "0.01.png", "0.02.png"}),
    ],
)
@pytest.mark.parametrize(("split", "scene_count"), [("train", 4), ("val", 2)])
def test_registered_variants_have_their_images_and_equal_boxes(
    cityscapes, variant, suffixes, split, scene_count
):
    records = DatasetCatalog.get(f"{variant}_{split}")
    assert (
        len({record["image_id"] for record in records})
        == len(records)
        == scene_count * len(suffixes)
    )
    assert {record["file_name"].rpartition("_")[2] for record in records} == suffixes
    assert all(Path(record["file_name"]).parents[1].name == split for record in records)
    assert (records[0]["height"], records[0]["width"]) == (64, 128)
    assert get_boxes(f"{variant}_{split}") == [
        ("bicycle", [10, 45, 49, 59], 1),
        ("car", [5, 10, 69, 39], 0),
        ("person", [80, 20, 99, 59], 0),
    ]


INSTANCE_IDS = [0, 7, 24, 26, 29, 24000, 24001, 25003, 27000, 28000, 30001, 31000, 32000, 33012]
CLASS_IDS = {24: 0, 25: 1, 26: 2, 27: 3, 28: 4, 31: 5, 32: 6, 33: 7}


@given(values=arrays(np.uint16, (6, 7), elements=st.sampled_from(INSTANCE_IDS), fill=st.nothing()))
def test_box_bounds_the_pixels_of_one_instance_id(tmp_path_factory, values):
    label_file = tmp_path_factory.getbasetemp() / "instances.png"
    Image.fromarray(values).save(label_file)
    expected = []
    for value in np.unique(values):
        y, x = np.nonzero(values == value)
        label = value if value < 1000 else value // 1000
        if label in CLASS_IDS and np.ptp(x) and np.ptp(y):
            box = [x.min(), y.min(), x.max(), y.max()]
            expected.append({"bbox": box, "category_id": CLASS_IDS[label], "iscrowd": value < 1000})
    assert reader.extract_boxes(label_file)["boxes"] == expected


def test_boxes_are_cached_outside_the_dataset(cityscapes, monkeypatch):
    files = set(cityscapes.rglob("*"))
    first = get_boxes("cityscapes_detection_val")
    monkeypatch.setattr(reader, "extract_boxes", None)
    assert get_boxes("foggy_cityscapes_all_val") == first
    assert set(cityscapes.rglob("*")) == files


def test_modified_label_file_invalidates_the_cache(cityscapes):
    assert get_boxes("foggy_cityscapes_val")
    label_file = min(cityscapes.glob("gtFine/val/*/*instanceIds.png"))
    Image.fromarray(np.zeros((64, 128), np.uint16)).save(label_file)
    assert get_boxes("foggy_cityscapes_val") == []


def test_truncated_or_unwritable_cache_is_ignored(cityscapes, tmp_path):
    expected = get_boxes("foggy_cityscapes_val")
    (cache,) = (tmp_path / "cache").rglob("*.json")
    cache.write_bytes(cache.read_bytes()[:50])
    assert get_boxes("foggy_cityscapes_val") == expected
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").write_text("a file instead of the directory")
    assert get_boxes("foggy_cityscapes_val") == expected


@pytest.mark.parametrize("pattern", ["gtFine/val/*/*instanceIds.png", "*foggy/val/*/*0.01.png"])
def test_error_names_the_missing_file(cityscapes, pattern):
    label_file = min(cityscapes.glob(pattern))
    label_file.unlink()
    with pytest.raises(SetupError, match=f"{label_file.name} is missing"):
        DatasetCatalog.get("foggy_cityscapes_all_val")


def test_error_names_the_directory_of_a_missing_download(cityscapes):
    shutil.rmtree(cityscapes / "leftImg8bit_foggy")
    with pytest.raises(SetupError, match=r"leftImg8bit_foggy/train holds no.*DETECTRON2_DATASETS"):
        DatasetCatalog.get("foggy_cityscapes_train")


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("leftImg8bit/val", "cityscapes_detection_val"),
        ("gtFine/train", "cityscapes_detection_train"),
        ("leftImg8bit_foggy/val/lindau", "foggy_cityscapes_all_val"),
    ],
)
def test_path_and_registered_name_give_equal_records(cityscapes, path, name):
    records = read_dataset(str(cityscapes / path), True).records
    assert [record | {"split": None} for record in DatasetCatalog.get(name)] == records
    target = read_dataset(str(cityscapes / path), False).records
    assert target == [{"file_name": record["file_name"]} for record in records]


def test_root_directory_uses_clear_train_and_val_splits(cityscapes):
    for test, split in ((False, "train"), (True, "val")):
        records = load_labelled(str(cityscapes), 8, for_evaluation=test).records
        expected = DatasetCatalog.get(f"cityscapes_detection_{split}")
        assert [record["file_name"] for record in records] == [
            record["file_name"] for record in expected
        ]
