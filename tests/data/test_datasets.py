import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import load_coco_json
from detectron2.structures import Boxes, Instances
from helpers import make_tiny_config, write_edited_copy
from hypothesis import given, settings
from hypothesis import strategies as st

from da_det import SetupError
from da_det.config import override_config
from da_det.data.datasets import merge_labelled_datasets, read_dataset, read_labelled_dataset
from da_det.data.domain_data import load_domain_data
from da_det.data.reading.records import Dataset
from da_det.evaluation.evaluator import ProtocolEvaluator


def load_source(cfg):
    data = load_domain_data(cfg)
    return Dataset(data.source, data.class_names)


def load_test_set(cfg, name):
    return load_domain_data(override_config(cfg, {"DATASETS.TEST": [name]})).test_sets[name]


def list_boxes(records):
    return [
        (
            Path(r["file_name"]).name,
            r["height"],
            [(a["bbox"], a["category_id"]) for a in r["annotations"]],
        )
        for r in records
    ]


def test_coco_reads_as_detectron2_reads_it(shapes, tmp_path):
    def make_ids_sparse(content):
        ids = {1: 90, 2: 0, 3: 7}
        for category in content["categories"]:
            category["id"] = ids[category["id"]]
        for box in content["annotations"]:
            box["category_id"] = ids[box["category_id"]]

    labels = write_edited_copy(shapes.source, tmp_path / "sparse.json", make_ids_sparse)
    expected = load_coco_json(labels, str(tmp_path / "sparse"), "sparse_ids")
    dataset = read_dataset(labels, labels=True)
    assert list_boxes(dataset.records) == list_boxes(expected)
    assert dataset.classes == MetadataCatalog.get("sparse_ids").thing_classes


@pytest.mark.parametrize(
    ("labels", "images"),
    [
        ("set/_annotations.coco.json", "set"),
        ("labels.JSON", "images"),
        ("annotations/instances_train2017.json", "train2017"),
        ("annotations/instances_default.json", "images/default"),
        ("annotations/instances_day_one.json", "images/day_one"),
        ("labels.json", "data"),
    ],
)
def test_coco_images_are_found_in_the_usual_directories(shapes, tmp_path, labels, images):
    shutil.copytree(Path(shapes.source).with_suffix(""), tmp_path / images)
    (tmp_path / labels).parent.mkdir(exist_ok=True)
    (tmp_path / labels).write_text(Path(shapes.source).read_text(), encoding="utf-8-sig")
    records = read_dataset(str(tmp_path / labels), labels=True).records
    assert records[0]["file_name"] == str(tmp_path / images / "00001.png")


def test_a_directory_gives_its_images_at_any_depth_and_nothing_else(tmp_path):
    for name in ("b.JPG", "a/é.png", "a/._é.png", ".hidden/c.png", "notes.txt", ".DS_Store"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    files = [record["file_name"] for record in read_dataset(str(tmp_path), labels=False).records]
    assert files == [str(tmp_path / "a/é.png"), str(tmp_path / "b.JPG")]


def test_target_labels_are_dropped_on_reading(run_config, shapes, tmp_path):
    broken = write_edited_copy(
        shapes.target, tmp_path / "t.json", lambda c: c.update(annotations="?")
    )
    records = read_dataset(shapes.target, labels=True).records
    DatasetCatalog.register(
        "labelled_target", lambda: [r | {"sem_seg_file_name": "x"} for r in records]
    )
    for target in load_domain_data(
        run_config("DATASETS.TARGET", [broken, "labelled_target"])
    ).targets:
        assert len(target.records) == 10
        assert set(target.records[0]) == {"file_name", "image_id", "height", "width"}


def test_classes_are_matched_by_name_across_sets(run_config, shapes, tmp_path):
    def reverse_ids(content):
        for category in content["categories"]:
            category["id"] = 9 - category["id"]
        for box in content["annotations"]:
            box["category_id"] = 9 - box["category_id"]
        content["categories"].append({"id": 0, "name": "placeholder without boxes"})

    reordered = write_edited_copy(shapes.test, tmp_path / "reordered.json", reverse_ids)
    cfg = run_config()
    assert list_boxes(load_test_set(cfg, reordered).records) == list_boxes(
        load_test_set(cfg, shapes.test).records
    )


def test_the_models_own_class_order_wins(run_config):
    reordered = load_source(run_config("DA.CLASSES", ["triangle", "square", "disc"]))
    for a, b in zip(reordered.records, load_source(run_config()).records, strict=True):
        assert a["annotations"][0]["category_id"] == 2 - b["annotations"][0]["category_id"]


def normalise_boxes(content):
    for box in content["annotations"]:
        box["bbox"] = [value / 64 for value in box["bbox"]]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda c: c.pop("categories"), "'categories' is missing"),
        (lambda c: c.update(images=[], annotations=[]), "holds no images"),
        (lambda c: c.update(annotations=[]), "has no boxes"),
        (lambda c: c.pop("annotations"), "has no labels"),
        (lambda c: c["images"][0].update(file_name="gone.png"), "gone.png was not found"),
        (lambda c: c["images"][4].update(file_name="gone.png"), "gone.png was not found"),
        (lambda c: c["images"][1].update(id=1), "two images have the id 1"),
        (lambda c: c["categories"][1].update(id=1), "two categories"),
        (lambda c: c["categories"].append({"id": 4, "name": "star"}), "is 3, but .* has 4"),
        (lambda c: c["annotations"][0].update(category_id=8), "category_id 8"),
        (lambda c: c["annotations"][0].update(image_id=99), "image_id 99"),
        (lambda c: c["annotations"][0].update(bbox=[0, 0, math.nan, 5]), "00001.png.*nan"),
        (lambda c: c["annotations"][0].update(bbox=[9, 9, -5, 5]), "00001.png.*-5"),
        (lambda c: c["annotations"][0].update(bbox=[99, 9, 5, 5]), "00001.png.*outside the 64"),
        (lambda c: c["annotations"][0].update(bbox=[1]), "annotation 1: its bbox is"),
        (lambda c: c["images"][0].update(width=80), "00001.png: it is 64 x 64, but .* 80 x 64"),
        (normalise_boxes, "between 0 and 1"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(run_config, shapes, tmp_path, edit, message):
    labels = write_edited_copy(shapes.source, tmp_path / "bad.json", edit)
    with pytest.raises(SetupError, match=message) as error:
        load_source(run_config("DATASETS.TRAIN", [labels]))
    assert labels in str(error.value)


def test_a_registered_class_id_that_would_train_as_background_is_an_error(run_config, shapes):
    records = read_dataset(shapes.source, labels=True).records
    records[0]["annotations"][0]["category_id"] = 3
    DatasetCatalog.register("ids_from_one", lambda: records)
    with pytest.raises(SetupError, match="category_id 3, but 3 classes"):
        load_source(run_config("DATASETS.TRAIN", ["ids_from_one"]))


def test_a_class_map_renames_merges_and_drops_in_every_set(run_config, shapes):
    def list_class_names(dataset):
        return [
            [dataset.classes[b["category_id"]] for b in r["annotations"]] for r in dataset.records
        ]

    plain, new = run_config(), {"disc": "round", "triangle": "round", "square": ""}
    cfg = run_config("DA.CLASS_MAP", list(new.items()), "MODEL.ROI_HEADS.NUM_CLASSES", 1)
    for load in (load_source, lambda cfg: load_test_set(cfg, shapes.test)):
        assert load(cfg).classes == ["round"]
        assert list_class_names(load(cfg)) == [
            [new[x] for x in row if new[x]] for row in list_class_names(load(plain))
        ]
    with pytest.raises(SetupError, match="Give pairs"):
        load_source(run_config("DA.CLASS_MAP", ["disc", "round"]))


def test_classes_that_the_model_lacks_are_listed(run_config, shapes, tmp_path):
    def rename_classes(content):
        content["categories"][0]["name"], content["categories"][1]["name"] = "Ball", "Box"

    renamed = write_edited_copy(shapes.source, tmp_path / "renamed.json", rename_classes)
    with pytest.raises(SetupError, match=r"'Ball', 'Box', which the model lacks.*DA.CLASS_MAP"):
        load_test_set(run_config(), renamed)


def test_a_placeholder_keeps_its_index_beside_a_class_of_the_same_name(
    run_config, shapes, tmp_path
):
    def add_placeholder(content):
        content["categories"].append({"id": 0, "name": content["categories"][0]["name"]})

    source = write_edited_copy(shapes.source, tmp_path / "roboflow.json", add_placeholder)
    cfg = run_config("DATASETS.TRAIN", [source], "MODEL.ROI_HEADS.NUM_CLASSES", 4)
    for dataset in (load_source(cfg), load_test_set(cfg, shapes.source)):
        assert {b["category_id"] for r in dataset.records for b in r["annotations"]} == {1, 2, 3}


def test_annotation_ids_and_old_labels_play_no_part_in_a_score(run_config, shapes, tmp_path):
    def compute_ap50():
        evaluator = ProtocolEvaluator(load_test_set(run_config(), labels))
        for record in ground_truth:
            boxes = [
                [x, y, x + w, y + h] for x, y, w, h in (b["bbox"] for b in record["annotations"])
            ]
            instances = Instances((64, 64), pred_boxes=Boxes(torch.tensor(boxes)))
            instances.scores = torch.ones(len(boxes))
            instances.pred_classes = torch.tensor([b["category_id"] for b in record["annotations"]])
            evaluator.process([record], [{"instances": instances}])
        return evaluator.evaluate()["bbox"]["AP50"]

    ground_truth = read_dataset(shapes.test, True).records
    labels = write_edited_copy(
        shapes.test, tmp_path / "zero.json", lambda c: [x.update(id=0) for x in c["annotations"]]
    )
    assert compute_ap50() == pytest.approx(100)
    content = json.loads(Path(labels).read_text())
    content["annotations"] = [x | {"bbox": [0, 0, 2, 2]} for x in content["annotations"]]
    Path(labels).write_text(json.dumps(content))
    assert compute_ap50() == 0


def test_a_missing_target_image_is_skipped_and_named(shapes, tmp_path):
    labels = write_edited_copy(
        shapes.target, tmp_path / "t.json", lambda c: c["images"][0].update(file_name="gone.png")
    )
    dataset = read_dataset(labels, labels=False)
    assert len(dataset.records) == 9
    assert "gone.png" in dataset.problems[0].cause


def test_an_image_that_was_truncated_after_a_first_read_is_named(run_config, shapes, tmp_path):
    shutil.copytree(Path(shapes.source).with_suffix(""), tmp_path / "set")
    cfg = run_config("DATASETS.TRAIN", [shutil.copy(shapes.source, str(tmp_path / "set.json"))])
    assert len(load_source(cfg).records) == 10
    path = tmp_path / "set" / "00003.png"
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(SetupError, match=r"00003.png.*truncated"):
        load_source(cfg)


THREE_CLASSES = make_tiny_config("fpn")
scalars = st.none() | st.integers() | st.floats() | st.text(max_size=3)
values = scalars | st.lists(scalars, max_size=5) | st.dictionaries(st.text(max_size=2), scalars)


@settings(max_examples=100)
@given(data=st.data(), value=values)
def test_any_damage_to_a_coco_file_is_read_or_reported_by_name(shapes, data, value):
    content = json.loads(Path(shapes.test).read_text())
    part = data.draw(st.sampled_from([content, *(rows[0] for rows in content.values())]))
    part[data.draw(st.sampled_from(sorted(part)))] = value
    damaged = Path(shapes.test).with_suffix("") / ".damaged.json"
    damaged.write_text(json.dumps(content))
    try:
        datasets = {str(damaged): read_labelled_dataset(str(damaged))}
        records = merge_labelled_datasets(datasets, THREE_CLASSES).records
    except SetupError as error:
        assert str(damaged) in str(error)
        return
    boxes = [box for record in records for box in record["annotations"]]
    assert all(0 <= box["category_id"] < 3 for box in boxes)
    assert all(math.isfinite(value) for box in boxes for value in box["bbox"])
