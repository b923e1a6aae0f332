import json
import logging
import tracemalloc
from copy import deepcopy

import numpy as np
import pytest
import torch
from detectron2.evaluation.pascal_voc_evaluation import voc_eval
from detectron2.structures import Boxes, BoxMode, Instances
from pycocotools import mask as mask_utils
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from da_det import SetupError
from da_det.data.datasets import read_dataset
from da_det.data.formats import Dataset
from da_det.data.images.synthetic import write_shapes
from da_det.data.reading.records import make_annotation
from da_det.evaluation.evaluator import ProtocolEvaluator
from da_det.evaluation.score_thresholds import describe_detection_limit
from da_det.structures import BoxTable

ALL_PROTOCOLS = ("coco", "coco_no_crowd", "voc07")


def evaluate_detections(dataset, detections, protocols=ALL_PROTOCOLS):
    """`detections` has a list of (XYXY, score, class) for each image, and optionally masks."""
    evaluator = ProtocolEvaluator(dataset, protocols)
    for record, image_detections in zip(dataset.records, detections, strict=True):
        instances = Instances(
            (64, 64),
            pred_boxes=Boxes(torch.tensor([row[0] for row in image_detections])),
            scores=torch.tensor([row[1] for row in image_detections]),
            pred_classes=torch.tensor([row[2] for row in image_detections]),
        )
        if image_detections and len(image_detections[0]) > 3:
            instances.pred_masks = torch.tensor(
                np.array([row[3] for row in image_detections], dtype=bool)
            )
        evaluator.process([record], [{"instances": instances}])
    return evaluator.evaluate()


def make_car_dataset(*images):
    """Each image is a list of (XYXY, iscrowd). The class "bus" has no objects."""
    records = []
    for index, boxes in enumerate(images):
        annotations = [make_annotation(0, box, is_crowd) for box, is_crowd in boxes]
        size = {"height": 64, "width": 64}
        records.append({"image_id": f"image {index}", "annotations": annotations, **size})
    return Dataset(records, ["car", "bus"])


def test_protocols_treat_cityscapes_groups_differently(caplog):
    dataset = make_car_dataset([([0, 0, 10, 10], 0), ([20, 20, 60, 60], 1)])
    dataset.records[0]["annotations"][1]["is_group"] = True
    inside_group = ([22, 22, 30, 30], 0.9, 0)
    car = ([0, 0, 10, 10], 0.8, 0)
    logger = logging.getLogger("detectron2.da_det.evaluation.evaluator")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, logger.name):
        results = evaluate_detections(dataset, [[inside_group, car]])
    logger.removeHandler(caplog.handler)
    assert results["bbox"]["AP50-car"] == pytest.approx(100)  # the first detection is ignored
    assert results["bbox_coco_no_crowd"]["AP50"] == pytest.approx(50)  # it is a false positive
    # It is a false positive and the group is missed: precision 1/2 at 6 of the 11 recalls.
    assert results["bbox_voc07"] == pytest.approx({"AP50": 300 / 11, "AP50-car": 300 / 11})
    assert all(f"protocol {name} (" in caplog.text for name in ALL_PROTOCOLS)


def test_false_positives_on_images_without_objects_count():
    detections = [[([0, 0, 10, 10], 0.8, 0)], [([0, 0, 10, 10], 0.9, 0)]]
    results = evaluate_detections(make_car_dataset([([0, 0, 10, 10], 0)], []), detections)
    assert [scores["AP50"] for scores in results.values()] == pytest.approx([50] * 3)


def test_no_detections_score_zero():
    results = evaluate_detections(make_car_dataset([([0, 0, 10, 10], 0)]), [[]])
    assert [scores["AP50"] for scores in results.values()] == [0] * 3


def test_unknown_protocol_error_lists_the_choices():
    with pytest.raises(SetupError, match="voc07"):
        ProtocolEvaluator(make_car_dataset([]), ["voc12"])


def make_noisy_detections(dataset):
    generator = np.random.default_rng(0)
    detections = []
    for record in dataset.records:
        image_detections = []
        for ground_truth in record["annotations"] * 2:
            box = BoxMode.convert(ground_truth["bbox"], BoxMode.XYWH_ABS, BoxMode.XYXY_ABS)
            label = (
                ground_truth["category_id"]
                if generator.random() < 0.8
                else int(generator.integers(3))
            )
            mask = mask_utils.decode(mask_utils.frPyObjects(ground_truth["segmentation"], 64, 64))[
                ..., 0
            ]
            mask = np.roll(mask, generator.integers(6), axis=0)
            image_detections.append(
                ((box + generator.normal(0, 1.5, 4)).tolist(), generator.random(), label, mask)
            )
        detections.append(image_detections)
    return detections


@pytest.mark.parametrize("task", ["bbox", "segm"])
def test_coco_matches_pycocotools_on_the_file(tmp_path, task):
    labels = write_shapes(tmp_path / "set", 20, hazy=False, seed=0)
    dataset = read_dataset(str(labels), labels=True)
    detections = make_noisy_detections(dataset)
    results = [
        {"image_id": record["image_id"], "category_id": label + 1, "score": score}
        | (
            {"bbox": BoxMode.convert(box, BoxMode.XYXY_ABS, BoxMode.XYWH_ABS)}
            if task == "bbox"
            else {"segmentation": mask_utils.encode(np.asfortranarray(mask))}
        )
        for record, image_detections in zip(dataset.records, detections, strict=True)
        for box, score, label, mask in image_detections
    ]
    ground_truth = COCO(labels)
    ground_truth.dataset["info"] = {}
    reference = COCOeval(ground_truth, ground_truth.loadRes(results), task)
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    actual = evaluate_detections(dataset, detections)[task]
    assert 10 < actual["AP50"] < 90
    assert [actual["AP"], actual["AP50"], actual["AP75"]] == pytest.approx(
        100 * reference.stats[:3]
    )
    squares = 100 * reference.eval["precision"][0, :, 1, 0, -1].mean()
    assert actual["AP50-square"] == pytest.approx(squares)
    assert json.loads(json.dumps(actual)) == actual


def test_voc07_matches_detectron2_voc_eval(tmp_path, monkeypatch):
    monkeypatch.setattr(np, "bool", bool, raising=False)
    dataset = read_dataset(str(write_shapes(tmp_path / "set", 23, False, seed=0)), labels=True)
    detections = make_noisy_detections(dataset)
    lines = []
    for index, record in enumerate(dataset.records):
        objects = ""
        for ground_truth in record["annotations"]:
            x, y, width, height = ground_truth["bbox"] = [
                round(value) for value in ground_truth["bbox"]
            ]
            ground_truth["iscrowd"] = int(index % 4 == 0)
            objects += (
                f"<object><name>{ground_truth['category_id']}</name><pose/><truncated>0</truncated>"
                f"<difficult>{ground_truth['iscrowd']}</difficult><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
                f"<xmax>{x + width}</xmax><ymax>{y + height}</ymax></bndbox></object>"
            )
        (tmp_path / f"{index}.xml").write_text(f"<annotation>{objects}</annotation>")
        lines += [[index, score, *box] for box, score, label, _ in detections[index] if label == 0]
    (tmp_path / "images.txt").write_text("\n".join(map(str, range(23))))
    (tmp_path / "0.txt").write_text("\n".join(" ".join(map(str, line)) for line in lines))
    files = [str(tmp_path / name) for name in ("{}.txt", "{}.xml", "images.txt")]
    expected = 100 * voc_eval(*files, "0", use_07_metric=True)[2]
    assert 10 < expected < 90
    assert evaluate_detections(dataset, detections)["bbox_voc07"]["AP50-disc"] == pytest.approx(
        expected
    )


def test_all_detections_count_and_a_reached_limit_is_reported():
    boxes = [[2 * (i % 30), 2 * (i // 30), 2 * (i % 30) + 2, 2 * (i // 30) + 2] for i in range(610)]
    results = evaluate_detections(
        make_car_dataset([(box, 0) for box in boxes]), [[(box, 0.9, 0) for box in boxes]]
    )
    assert results["bbox"]["AP50"] == pytest.approx(100)
    table = BoxTable.from_rows([[0, 0, 0.9, *box] for box in boxes[:100]])
    assert "DETECTIONS_PER_IMAGE, which is 100" in describe_detection_limit(table, 100)
    assert describe_detection_limit(table, 1000) == ""


def make_random_problem(seed, box_count):
    """Return a dataset and detections on a coarse grid, so that IoUs and scores have ties."""
    generator = np.random.default_rng(seed)

    def draw_box():
        box = [*generator.integers(0, 8, 2).tolist(), *generator.integers(4, 9, 2).tolist()]
        return {"bbox": [4 * value for value in box], "category_id": int(generator.integers(2))}

    records = []
    detections = []
    for image_id in range(2):
        annotations = [
            draw_box() | {"bbox_mode": BoxMode.XYWH_ABS, "iscrowd": int(index % 7 == 6)}
            for index in range(box_count // 4)
        ]
        records.append({"image_id": image_id, "annotations": annotations})
        for _ in range(box_count):
            score = int(generator.integers(20)) / 20
            detections.append(draw_box() | {"image_id": image_id, "score": score})
    return Dataset(records, ["car", "bus"]), detections


def evaluate_coco_results(dataset, detections, protocol):
    evaluator = ProtocolEvaluator(dataset, [protocol])
    evaluator.add_detections(detections)
    return evaluator.evaluate()


def compute_devkit_ap(dataset, detections, class_id):
    """A transcription of VOCevaldet.m, with the strict IoU threshold of its Python port."""
    detections = [box for box in detections if box["category_id"] == class_id]
    objects = [
        [box for box in record["annotations"] if box["category_id"] == class_id]
        for record in dataset.records
    ]
    detected = set()
    is_true_positive = []
    for detection in sorted(detections, key=lambda box: -box["score"]):
        x, y, width, height = detection["bbox"]
        ious = []
        for annotation in objects[detection["image_id"]]:
            gt_x, gt_y, gt_width, gt_height = annotation["bbox"]
            overlap_x = max(min(x + width, gt_x + gt_width) - max(x, gt_x) + 1, 0)
            overlap_y = max(min(y + height, gt_y + gt_height) - max(y, gt_y) + 1, 0)
            areas = (width + 1) * (height + 1) + (gt_width + 1) * (gt_height + 1)
            ious.append(overlap_x * overlap_y / (areas - overlap_x * overlap_y))
        if max(ious, default=0) <= 0.5:
            is_true_positive.append(False)
            continue
        best = objects[detection["image_id"]][np.argmax(ious)]
        if not best["iscrowd"]:
            is_true_positive.append(id(best) not in detected)
            detected.add(id(best))
    true_counts = np.cumsum(is_true_positive)
    precision = true_counts / np.arange(1, len(true_counts) + 1)
    recall = true_counts / sum(not box["iscrowd"] for boxes in objects for box in boxes)
    return 100 * np.mean([precision[recall >= step / 10].max(initial=0) for step in range(11)])


@pytest.mark.parametrize(("seed", "box_count"), [(0, 30), (1, 30), (2, 60), (3, 300)])
def test_voc07_ignores_difficult_boxes_as_the_devkit_does(seed, box_count):
    dataset, detections = make_random_problem(seed, box_count)
    actual = evaluate_coco_results(dataset, detections, "voc07")["bbox_voc07"]
    for class_id, name in enumerate(dataset.classes):
        expected = compute_devkit_ap(dataset, detections, class_id)
        assert 0 < expected < 100
        assert actual[f"AP50-{name}"] == pytest.approx(expected)


@pytest.mark.parametrize(("seed", "box_count"), [(0, 30), (1, 30), (2, 60), (3, 300)])
def test_coco_matches_pycocotools_with_crowds_and_ties(seed, box_count):
    dataset, detections = make_random_problem(seed, box_count)
    annotations = []
    for record in dataset.records:
        for box in record["annotations"]:
            ids = {"id": len(annotations) + 1, "image_id": record["image_id"]}
            annotations.append(box | ids | {"area": 1})
    ground_truth = COCO()
    ids = [{"id": 0}, {"id": 1}]
    ground_truth.dataset = {
        "info": {},
        "images": ids,
        "categories": ids,
        "annotations": annotations,
    }
    ground_truth.createIndex()
    reference = COCOeval(ground_truth, ground_truth.loadRes(deepcopy(detections)), "bbox")
    reference.params.areaRng = [[0, np.inf]]
    reference.params.maxDets = [box_count]
    reference.evaluate()
    reference.accumulate()
    expected = 100 * reference.eval["precision"].reshape(10, -1).mean(axis=1)
    actual = evaluate_coco_results(dataset, detections, "coco")["bbox"]
    assert [actual["AP"], actual["AP50"], actual["AP75"]] == pytest.approx(
        [expected.mean(), expected[0], expected[5]]
    )


def test_mask_ap_is_reported_although_some_annotations_have_no_mask():
    dataset = make_car_dataset([([0, 0, 10, 10], 0), ([20, 20, 30, 30], 0), ([40, 40, 60, 60], 1)])
    dataset.records[0]["annotations"][0]["segmentation"] = [[0, 0, 10, 0, 10, 10, 0, 10]]
    mask = np.zeros((64, 64))
    mask[:10, :10] = 1
    results = evaluate_detections(dataset, [[([0, 0, 10, 10], 0.9, 0, mask)]])
    for key in ("segm", "segm_coco_no_crowd", "segm_voc07"):
        assert results[key]["AP50"] == pytest.approx(100)
    assert "segm" not in evaluate_detections(dataset, [[([0, 0, 10, 10], 0.9, 0)]])

    evaluator = ProtocolEvaluator(dataset)
    no_instances = Instances((64, 64), scores=torch.zeros(0), pred_masks=torch.zeros(0, 64, 64))
    evaluator.process(dataset.records, [{"instances": no_instances}])
    assert evaluator.evaluate()["segm"]["AP50"] == 0


def test_five_thousand_boxes_are_scored_without_a_dense_iou_matrix():
    corners = [
        [index % 100, index // 100, index % 100 + 1, index // 100 + 1] for index in range(5000)
    ]
    dataset = make_car_dataset([(box, 0) for box in corners])
    detections = [
        {"image_id": "image 0", "category_id": 0, "score": 1, "bbox": [x, y, 1, 1]}
        for x, y, _, _ in corners
    ]
    tracemalloc.start()
    results = evaluate_coco_results(dataset, detections, "coco")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert results["bbox"]["AP"] == pytest.approx(100)
    assert peak_bytes < 5000**2  # A dense matrix takes eight times as much.
