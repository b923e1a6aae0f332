"""Files of predictions from other tools."""

import json
from pathlib import Path

import numpy as np
import pytest
from pycocotools import mask as mask_utils
from scenes import IMAGE, SCENE, make_coco, make_voc, write_files

from da_det import SetupError
from da_det.data.datasets import read_dataset
from da_det.data.predictions import Predictions, load_detections
from da_det.evaluation.evaluator import ProtocolEvaluator

CLASSES = ["WBC", "RBC"]
# Ultralytics' image_id is the file name's stem, and its category_id counts classes from 1.
ULTRALYTICS_ROWS = [
    {"image_id": 1, "file_name": "0001.png", "category_id": 1, "bbox": [8, 4, 32, 16], "score": 1},
    {"image_id": 2, "file_name": "0002.png", "category_id": 2, "bbox": [40, 0, 40, 20], "score": 1},
]
EXPECTED = [("0001.png", "WBC"), ("0002.png", "RBC")]


def read_predictions(root, rows, dataset_name, class_names=CLASSES):
    """Return (file name, class name) for each box. The COCO file numbers its images in reverse."""
    images = [{"id": 2, "file_name": "0001.png"}, {"id": 1, "file_name": "0002.png"}]
    categories = [{"id": 1, "name": "WBC"}, {"id": 2, "name": "RBC"}]
    files = {"target/0001.png": IMAGE, "target/0002.png": IMAGE, "predictions.json": rows}
    write_files(root, files | {"target.json": {"images": images, "categories": categories}})
    predictions = Predictions(str(root / "predictions.json"), str(root / dataset_name), class_names)
    paths = [str(root / "target" / name) for name in ("0001.png", "0002.png")]
    records = [{"file_name": path} for path in paths]
    matches = predictions.match_files(paths, [])
    assert matches.keys() == set(paths)
    table = predictions.build_table(records, matches)
    return [
        (Path(paths[image_index]).name, predictions.classes[class_id])
        for image_index, class_id in zip(table.image.tolist(), table.label.tolist(), strict=True)
    ]


def remove_key(rows, removed_key):
    return [{key: row[key] for key in row if key != removed_key} for row in rows]


@pytest.mark.parametrize("dataset_name", ["target", "target.json"])
def test_file_name_takes_precedence_over_image_id(tmp_path, dataset_name):
    assert read_predictions(tmp_path, ULTRALYTICS_ROWS, dataset_name) == EXPECTED


@pytest.mark.parametrize("dataset_name", ["target", "target.json"])
def test_class_name_takes_precedence_over_category_id(tmp_path, dataset_name):
    rows = [row | {"category_name": "platelet"} for row in ULTRALYTICS_ROWS]
    actual = read_predictions(tmp_path, rows, dataset_name, class_names=[])
    assert actual == [("0001.png", "platelet"), ("0002.png", "platelet")]


def test_bare_list_covers_images_without_detections(tmp_path):
    assert read_predictions(tmp_path, ULTRALYTICS_ROWS[1:], "target") == EXPECTED[1:]


def test_image_id_is_a_coco_id_or_else_a_file_name_stem(tmp_path):
    rows = remove_key(ULTRALYTICS_ROWS, "file_name")
    assert read_predictions(tmp_path, rows, "target") == EXPECTED
    actual = read_predictions(tmp_path, rows, "target.json")
    assert actual == [("0001.png", "RBC"), ("0002.png", "WBC")]


@pytest.mark.parametrize(
    ("rows", "dataset_name", "class_names", "message"),
    [
        (ULTRALYTICS_ROWS, "target", [], "category ids have no names"),
        (ULTRALYTICS_ROWS, "target", [*CLASSES, "platelet"], "from 0 or from 1"),
        (ULTRALYTICS_ROWS, "target.json", CLASSES[::-1], "or be the dataset's"),
        ([ULTRALYTICS_ROWS[1] | {"file_name": "x.png"}], "target", CLASSES, "none of its file"),
        ([{"image_id": 7, "category_id": 2}], "target", CLASSES, "image_id 7 .* 0 images"),
        ([ULTRALYTICS_ROWS[1] | {"score": 90}], "target", CLASSES, "score 90"),
        ([ULTRALYTICS_ROWS[1] | {"bbox": [9, 9, -5, 5]}], "target", CLASSES, "not a valid"),
        (ULTRALYTICS_ROWS[1:] * 20_001, "target", CLASSES, "0002.png exceeds the limit of 20,000"),
    ],
)
def test_ambiguous_or_invalid_rows_raise_an_error(
    tmp_path, rows, dataset_name, class_names, message
):
    with pytest.raises(SetupError, match=rf"predictions\.json.*{message}"):
        read_predictions(tmp_path, rows, dataset_name, class_names)


def evaluate_file(root, rows, dataset_name):
    dataset = read_dataset(str(root / dataset_name), True)
    dataset.records[0].update(image_id="a", width=80, height=40)
    path = write_files(root, {"predictions.json": rows}) / "predictions.json"
    evaluator = ProtocolEvaluator(dataset)
    evaluator.add_detections(load_detections(str(path), dataset, str(root / dataset_name)))
    return evaluator.evaluate()


def test_coco_file_is_scored_against_labels_in_another_format(tmp_path):
    write_files(tmp_path, {"set/a.png": IMAGE, "set/a.xml": make_voc()})
    scene = [SCENE[0], ("an unknown class", SCENE[1][1])]
    scores = evaluate_file(tmp_path, make_coco("C:\\images\\a.png", scene), "set")["bbox"]
    assert (scores["AP50-no"], scores["AP50-stop sign"]) == (100, 0)
    with pytest.raises(SetupError, match=r"such as b\.png.*No box is left"):
        evaluate_file(tmp_path, make_coco("b.png"), "set")


def test_segmentation_results_are_scored_as_boxes_and_masks(tmp_path):
    labels = json.loads(make_coco(scene=SCENE[:1]))
    labels["annotations"][0]["segmentation"] = [[20, 10, 60, 10, 60, 30, 20, 30]]
    write_files(tmp_path, {"a.png": IMAGE, "labels.json": labels})
    mask = np.zeros((40, 80), np.uint8, order="F")
    mask[10:30, 20:60] = 1
    rle = {"size": [40, 80], "counts": mask_utils.encode(mask)["counts"].decode()}
    row = {"image_id": 0, "category_id": 0, "score": 0.5, "segmentation": rle}
    results = evaluate_file(tmp_path, [row], "labels.json")
    assert (results["bbox"]["AP"], results["segm"]["AP"]) == (100, 100)
    rle["size"] = [80, 40]
    with pytest.raises(SetupError, match=r"mask of size \[80, 40\]"):
        evaluate_file(tmp_path, [row], "labels.json")
