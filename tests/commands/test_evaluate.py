import json
from pathlib import Path

import pytest
from helpers import write_edited_copy
from pycocotools import mask as mask_utils
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from da_det import SetupError, evaluate, suggest
from da_det.cli import main
from da_det.data.images.hashing import compute_image_fingerprint


def compute_reference_ap50(labels_path, detections, task="bbox"):
    ground_truth = COCO(labels_path)
    reference = COCOeval(ground_truth, ground_truth.loadRes(detections), task)
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    return 100 * reference.stats[1]


def test_ap50_matches_pycocotools_with_classes_matched_by_name(
    model, predict_with_detectron2, shapes, tmp_path
):
    """The labels are shifted copies of some detections, so that AP50 is far from 0."""
    detections = []
    for image in json.loads(Path(shapes.test).read_text())["images"]:
        instances = predict_with_detectron2(Path(shapes.test).with_suffix("") / image["file_name"])
        boxes = instances.pred_boxes.tensor.clone()
        boxes[:, 2:] -= boxes[:, :2]
        for row in range(len(instances)):
            detections.append(
                {
                    "image_id": image["id"],
                    "bbox": boxes[row].tolist(),
                    "category_id": 3 - int(instances.pred_classes[row]),
                    "score": float(instances.scores[row]),
                }
            )

    def replace_labels(content):
        content["info"] = {}
        for category in content["categories"]:
            category["id"] = 4 - category["id"]
        content["annotations"] = []
        for annotation_id, detection in enumerate(detections[::3], 1):
            x, y, width, height = detection["bbox"]
            box = [x, y, 0.9 * width, 0.9 * height]
            content["annotations"].append(
                detection | {"id": annotation_id, "bbox": box, "area": 1, "iscrowd": 0}
            )

    labels = write_edited_copy(shapes.test, tmp_path / "labels.json", replace_labels)
    result = evaluate(model, dataset=labels)
    expected_ap50 = compute_reference_ap50(labels, detections)
    assert result["bbox"]["AP50"] == pytest.approx(expected_ap50, abs=0.5)
    assert result["bbox"]["AP50"] > 10
    assert result["objects"]["disc"] == len(COCO(labels).getAnnIds(catIds=[3]))
    voc_result = evaluate(model, dataset=labels, protocol="voc07")
    assert "AP" not in voc_result["bbox"]
    assert "VOC07" in voc_result["description"]


def test_predictions_file_gets_box_and_mask_ap_of_pycocotools(shapes, tmp_path, capsys):
    detections = []

    def add_masks(content):
        content["info"] = {}
        images = {image["id"]: image for image in content["images"]}
        for index, annotation in enumerate(content["annotations"]):
            x, y, width, height = annotation["bbox"]
            right = x + width
            bottom = y + height
            annotation["segmentation"] = [[x, y, right, y, right, bottom, x, bottom]]
            annotation |= {"area": width * height, "iscrowd": 0}
            if index % 2:  # The box is right, but the mask covers a quarter of it.
                right = x + width / 4
            image = images[annotation["image_id"]]
            polygon = [x, y, right, y, right, bottom, x, bottom]
            (mask,) = mask_utils.frPyObjects([polygon], image["height"], image["width"])
            mask["counts"] = mask["counts"].decode()
            detection = {key: annotation[key] for key in ("image_id", "category_id", "bbox")}
            detections.append(detection | {"segmentation": mask, "score": 1 - index / 100})

    labels = write_edited_copy(shapes.test, tmp_path / "labels.json", add_masks)
    predictions_path = tmp_path / "results.json"
    predictions_path.write_text(json.dumps(detections))
    result = evaluate(dataset=labels, predictions=predictions_path)
    assert result["bbox"]["AP50"] == pytest.approx(100)
    assert 10 < result["segm"]["AP50"] < 90
    assert result["segm"]["AP50"] == pytest.approx(
        compute_reference_ap50(labels, detections, "segm")
    )

    main(["evaluate", labels, "--predictions", str(predictions_path)])
    assert f"segm AP {result['segm']['AP']:.1f}" in capsys.readouterr().out
    with pytest.raises(SetupError, match="cannot be combined"):
        evaluate("run", dataset=labels, predictions=predictions_path)


@pytest.mark.parametrize("keeps_checksum", [True, False])
def test_unedited_labels_are_rejected(model, shapes, tmp_path, keeps_checksum):
    labels_path = Path(suggest(model, target=shapes.target, count=3, output=tmp_path)["labels"])
    if not keeps_checksum:
        content = json.loads(labels_path.read_text())
        labels_path.write_text(json.dumps(content | {"info": {}}))
    with pytest.raises(SetupError, match="Correct"):
        evaluate(model, dataset=labels_path)


def test_training_images_are_named(copy_model, shapes):
    path = min(Path(shapes.test).with_suffix("").iterdir())
    fingerprint = compute_image_fingerprint({"file_name": str(path)})
    result = evaluate(copy_model(labelled_digests=[fingerprint]), dataset=shapes.test)
    assert result["training_images"] == [str(path)]
    assert path.name in result["notes"][0]


def test_unknown_protocol_and_empty_labels_are_rejected(model, shapes, tmp_path):
    with pytest.raises(SetupError, match="voc07"):
        evaluate(model, dataset=shapes.test, protocol="voc")
    labels = write_edited_copy(
        shapes.test, tmp_path / "empty.json", lambda content: content["annotations"].clear()
    )
    with pytest.raises(SetupError, match=r"empty\.json has no boxes"):
        evaluate(model, dataset=labels)
