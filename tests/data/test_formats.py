"""One scene, written as each tool exports it."""

import os
from contextlib import suppress
from pathlib import Path

import pytest
from detectron2.structures import BoxMode
from helpers import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from scenes import (
    IMAGE,
    RANDOM_SCENES,
    SCENE,
    YOLO_BOXES,
    YOLO_NAMES,
    YOLO_POLYGONS,
    YOLO_YAML,
    corrupt_file,
    get_scenes,
    load_labelled,
    make_bdd_labels,
    make_coco,
    make_kitti,
    make_voc,
    write_files,
)

from da_det import SetupError
from da_det.commands.check import check
from da_det.data.datasets import read_dataset
from da_det.data.domain_data import load_domain_data
from da_det.data.formats import XYWH, XYXY, get_box_corners
from da_det.data.reading.records import Dataset
from da_det.engine.run import load_config

# For each export: the paths that a user may pass, the image, and the other files.
EXPORTS = {
    "CVAT COCO": (
        [".", "annotations", "annotations/instances_default.json"],
        "images/default/day/a.png",
        {
            "annotations/instances_default.json": make_coco("day/a.png"),
            "annotations/person_keypoints_default.json": make_coco("day/a.png", []),
        },
    ),
    "Label Studio COCO": (
        [".", "result.json"],
        "images/é 1.PNG",
        {"result.json": make_coco("..\\..\\media\\upload\\3\\%C3%A9%201.PNG"), "notes.json": {}},
    ),
    "VOCdevkit": (
        [".", "VOC2007", "VOC2007/Annotations", "VOC2007/ImageSets/Main/no_val.txt"],
        "VOC2007/JPEGImages/a.jpg",
        {
            "VOC2007/Annotations/a.xml": make_voc(
                object_xml="<part><name>head</name><bndbox/></part>"
            ),
            "VOC2007/ImageSets/Main/no_val.txt": "a -1\n",
            "VOC2007/SegmentationClass/a.png": IMAGE,
        },
    ),
    "VoTT": (
        [".", "ImageSets/Main/no_train.txt"],
        "JPEGImages/v.mp4#t=1.jpg",
        {"Annotations/v.mp4#t=1.xml": make_voc(), "ImageSets/Main/no_train.txt": "v.mp4#t=1.jpg 1"},
    ),
    "renamed XML": (
        ["."],
        "a.png",
        {"b.xml": make_voc(file_name="C:\\x\\a.png"), "meta.xml": "<meta/>"},
    ),
    "Roboflow YOLO": (
        [".", "data.yaml", "train", "train/images", "train/labels"],
        "train/images/a.jpg",
        {
            "data.yaml": "train: ../train/images\nval: ../valid/images/\n" + YOLO_YAML,
            "train/labels/a.txt": YOLO_POLYGONS,
            "README.roboflow.txt": "2 classes",
        },
    ),
    "CVAT Ultralytics": (
        [".", "data.yaml", "train.txt", "images/train"],
        "images/train/a.png",
        {
            "data.yaml": "path: .\ntrain: train.txt\nnames:\n  1: no\n  0: stop sign\n",
            "train.txt": "data/images/train/a.png\n",
            "labels/train/a.txt": YOLO_BOXES.replace("\n", " 17\n"),  # with track ids
        },
    ),
    "YOLO pose": (
        [".", "data.yaml"],
        "images/a.png",
        {
            "data.yaml": "train: [images]\nkpt_shape: [2, 3]\n" + YOLO_YAML,
            "labels/a.txt": YOLO_BOXES.replace("\n", " 0 0 2 1 1 2\n"),
        },
    ),
    "CVAT Darknet": (
        [".", "obj.names", "obj.data", "train.txt"],
        "obj_train_data/a.png",
        {
            "obj.names": YOLO_NAMES,
            "obj.data": "classes = 2",
            "train.txt": "data/obj_train_data/a.png",
            "obj_train_data/a.txt": YOLO_BOXES,
        },
    ),
    "LabelImg YOLO": (
        [".", "labels/classes.txt"],
        "images/a.png",
        {"labels/classes.txt": YOLO_NAMES, "labels/a.txt": YOLO_BOXES},
    ),
    "KITTI": (
        [".", "training", "training/label_2"],
        "training/image_2/0.png",
        {"training/label_2/0.txt": make_kitti(), "training/calib/0.txt": "P0:" + " 7" * 12},
    ),
    "BDD100K": (
        [".", "labels/det_20/det_val.json"],
        "images/100k/val/a.jpg",
        {"labels/det_20/det_val.json": [{"name": "a.jpg", "labels": make_bdd_labels()}]},
    ),
    "BDD100K by image": (
        ["labels/100k/val"],
        "images/100k/val/a.jpg",
        {"labels/100k/val/a.json": {"name": "a", "frames": [{"objects": make_bdd_labels()}]}},
    ),
    "Scalabel": (
        ["x.json"],
        "images/v/a.jpg",
        {"x.json": {"frames": [{"name": "a.jpg", "videoName": "v", "labels": make_bdd_labels()}]}},
    ),
}


def test_box_modes_equal_detectron2_constants():
    assert (BoxMode(XYXY), BoxMode(XYWH)) == (BoxMode.XYXY_ABS, BoxMode.XYWH_ABS)


@pytest.mark.parametrize("has_windows_line_endings", [False, True])
@pytest.mark.parametrize("export", EXPORTS)
def test_export_loads_as_labelled_dataset_and_as_target(tmp_path, export, has_windows_line_endings):
    dataset_names, image, files = EXPORTS[export]
    if has_windows_line_endings:
        files = dict(files)
        for name, text in files.items():
            if isinstance(text, str):
                files[name] = "\ufeff" + text.replace("\n", " \r\n\r\n")
    root = write_files(
        tmp_path / "données", files | {image: IMAGE, ".DS_Store": "", "Thumbs.db": ""}
    )
    for dataset_name in dataset_names:
        dataset = load_labelled(str(root / dataset_name))
        assert get_scenes(dataset) == [SCENE], dataset_name
        assert dataset.records[0]["file_name"] == str(root / image)
        (target,) = read_dataset(str(root / dataset_name), False).records
        assert target["file_name"] == str(root / image)
        assert "annotations" not in target


def test_yolo_preserves_class_order_and_polygons(tmp_path):
    write_files(
        tmp_path, {"a.png": IMAGE, "a.txt": YOLO_POLYGONS, "classes.txt": YOLO_NAMES + "unused"}
    )
    dataset = read_dataset(str(tmp_path), True)
    assert dataset.classes == ["stop sign", "no", "unused"]
    assert dataset.records[0]["annotations"][0]["segmentation"] == [[20, 10, 60, 10, 40, 30]]


def make_split_files(name, make_labels, images="{}/a.png"):
    """Train and val, whose files have the same names and one object each."""
    files = {}
    for split, labelled_box in zip(("train", "valid"), SCENE, strict=True):
        files |= {images.format(split): IMAGE, name.format(split): make_labels([labelled_box])}
    return files


def make_yolo(scene):
    return YOLO_BOXES.splitlines()[SCENE.index(scene[0])]


@pytest.mark.parametrize(
    ("dataset_name", "files"),
    [
        (".", make_split_files("{}/_annotations.coco.json", lambda scene: make_coco(scene=scene))),
        (".", make_split_files("labels/{}/a.xml", make_voc, "images/{}/a.png")),
        (".", make_split_files("{}/label_2/a.txt", make_kitti, "{}/image_2/a.png")),
        (".", make_split_files("{}/a.txt", make_yolo) | {"classes.txt": YOLO_NAMES}),
        (
            "d.yaml",
            make_split_files("{}/a.txt", make_yolo)
            | {"d.yaml": "train: train\nval: valid\n" + YOLO_YAML},
        ),
        (
            ".",
            make_split_files("Annotations/x{}.xml", make_voc, "JPEGImages/x{}.jpg")
            | {"ImageSets/Main/train.txt": "xtrain", "ImageSets/Main/val.txt": "xvalid"},
        ),
    ],
)
def test_training_and_evaluation_use_different_splits(tmp_path, dataset_name, files):
    dataset_name = str(write_files(tmp_path, files) / dataset_name)
    assert get_scenes(load_labelled(dataset_name)) == [SCENE[:1]]
    assert get_scenes(load_labelled(dataset_name, 2, for_evaluation=True)) == [SCENE[1:]]
    assert check(dataset_name).splits == {"train": 1, "val": 1}


def test_unpaired_image_is_background_and_unpaired_label_file_is_reported(tmp_path):
    files = {"i/a.png": IMAGE, "i/b.png": IMAGE, "logo.png": IMAGE}
    write_files(tmp_path, files | {"l/a.xml": make_voc(file_name="b.png"), "l/c.xml": make_voc()})
    dataset = read_dataset(str(tmp_path), True)
    assert get_scenes(dataset) == [SCENE, []]
    assert [Path(problem.file).name for problem in dataset.problems] == ["b.png", "c.xml"]


def test_difficult_objects_and_crowds_are_ignore_regions(tmp_path):
    crowd = [make_bdd_labels()[0] | {"attributes": {"crowd": True}}, make_bdd_labels()[1]]
    write_files(tmp_path, {"b/a.png": IMAGE, "b/x.json": [{"name": "a.png", "labels": crowd}]})
    write_files(
        tmp_path, {"v/a.png": IMAGE, "v/a.xml": make_voc(object_xml="<difficult>1</difficult>")}
    )
    for directory, expected in (("b", [1, 0]), ("v", [1, 1])):
        (record,) = read_dataset(str(tmp_path / directory), True).records
        assert [box["iscrowd"] for box in record["annotations"]] == expected


@pytest.mark.parametrize("config", ["r50_fpn_default", "vgg16_da_faster"])
@pytest.mark.parametrize("source", ["sim10k", "kitti"])
def test_car_benchmark_configs_drop_other_classes(
    cityscapes, tmp_path, monkeypatch, source, config
):
    monkeypatch.chdir(tmp_path)
    box = [1, 2, 30, 40]
    other_classes = ["Van", "Truck", "Pedestrian", "Person_sitting", "Cyclist", "Tram", "Misc"]
    files = {
        "sim10k/VOC2012/JPEGImages/1.jpg": IMAGE,
        "sim10k/VOC2012/Annotations/1.xml": make_voc(
            [(name, box) for name in ("motorbike", "car", "person")]
        ),
        "kitti/training/image_2/1.png": IMAGE,
        "kitti/training/label_2/1.txt": make_kitti(
            [(name, box) for name in [*other_classes, "Car"]]
        ),
    }
    write_files(tmp_path / "datasets", files)
    cfg = load_config(ROOT / "configs" / f"{source}_cityscapes" / f"{config}.yaml")
    data = load_domain_data(cfg)
    assert get_scenes(Dataset(data.source, data.class_names)) == [[("car", box)]]
    assert get_scenes(data.test_sets[cfg.DATASETS.TEST[0]]) == [[("car", [5, 10, 69, 39])]] * 2


ENTITY_EXPANSION_XML = (
    '<!DOCTYPE a [<!ENTITY a "ha"><!ENTITY b "&a;&a;">]><annotation>&b;</annotation>'
)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.xml": make_voc()[:90]}, r"a.xml: .*line 1"),
        ({"a.xml": make_voc([("x", [50, 5, 9, 9])])}, r"a.png: .*negative width"),
        ({"a.xml": make_voc([("x", [0.1 - 1, 0.1 - 1, 0.5, 0.5])])}, "a.png: .*between 0 and 1"),
        ({"a.xml": make_voc([("", [1, 1, 9, 9])])}, "a.xml: an object has no <name>"),
        ({"a.xml": ENTITY_EXPANSION_XML}, "a.xml: it defines XML entities"),
        ({"a.txt": YOLO_BOXES}, "no class names"),
        ({"a.txt": YOLO_BOXES, "x.names": "one"}, "a.txt: line 1.*from 0 to 0"),
        ({"a.txt": "0 40 20 9 9", "x.names": YOLO_NAMES}, "a.txt: line 1.*fractions"),
        ({"a.txt": "0 .5 nan .1 .1", "x.names": YOLO_NAMES}, "a.txt: line 1.*fractions"),
        ({"a.txt": YOLO_BOXES + "0 0,5 0,5 0,1 0,1", "x.names": YOLO_NAMES}, "a.txt: line 3.*0,5"),
        ({"a.txt": YOLO_BOXES, "x.names": YOLO_NAMES.encode("utf-16")}, "x.names: it is not UTF-8"),
        (
            {"a.txt": YOLO_BOXES, "d.yaml": "a: &a [x]\nnames: [*a, *a]"},
            "d.yaml: it has YAML aliases",
        ),
        (
            {"a.txt": YOLO_BOXES, "d.yaml": "names: " + "[" * 99999},
            "d.yaml: it is nested too deeply",
        ),
        ({"a.txt": YOLO_BOXES, "d.yaml": "#" * (1 << 21)}, "d.yaml: it is larger than the limit"),
        ({"a.txt": make_kitti() + "Car 0 0"}, "a.txt: line 4"),
        ({"x.json": "[" * 999999}, "x.json: it is nested too deeply"),
        ({"x.json": make_coco(), "y.json": make_coco()}, "list the same images"),
        ({"x.json": [{"name": "b.jpg", "labels": []}]}, "b.jpg was not found"),
        (
            {"x.json": [{"name": f"{name}/a.png", "labels": []} for name in "bc"]},
            "c/a.png was not found",
        ),
        (
            {"x.json": [{"name": "a.png", "labels": make_bdd_labels([(None, [1] * 4)])}]},
            "frame 1: .* no name",
        ),
        ({"x.json": make_coco()[:-9]}, "x.json: it is truncated"),
        ({}, "No labels can be read"),
    ],
)
def test_parse_error_names_the_file(tmp_path, files, message):
    with pytest.raises(SetupError, match=message):
        load_labelled(str(write_files(tmp_path, files | {"a.png": IMAGE})))


def test_oversized_file_is_rejected_before_parsing(tmp_path):
    (tmp_path / "x.json").touch()
    os.truncate(tmp_path / "x.json", 1 << 32)
    with pytest.raises(SetupError, match=r"x.json: it is larger than the limit of 2048 MiB"):
        read_dataset(str(tmp_path / "x.json"), True)


def test_yaml_tags_do_not_execute_code(tmp_path):
    code = f"train: .\nnames: !!python/object/apply:os.mkdir ['{tmp_path}/made']"
    read_dataset(str(write_files(tmp_path, {"a.png": IMAGE, "d.yaml": code}) / "d.yaml"), True)
    assert not (tmp_path / "made").exists()


@settings(max_examples=20)
@given(scene=RANDOM_SCENES)
def test_random_scene_round_trips(tmp_path_factory, scene):
    frames = [{"name": "a.png", "labels": make_bdd_labels(scene)}]
    label_files = {
        "a.xml": make_voc(scene),
        "a.txt": make_kitti(scene),
        "c.json": make_coco(scene=scene),
    }
    for name, content in (label_files | {"b.json": frames}).items():
        root = tmp_path_factory.getbasetemp() / "scenes" / name.replace(".", "_")
        write_files(root, {name: content, "a.png": IMAGE})
        assert get_scenes(read_dataset(str(root), True)) == [scene]


@settings(max_examples=150)
@given(data=st.data(), export=st.sampled_from(list(EXPORTS)))
def test_corrupted_file_is_valid_or_raises_setup_error(tmp_path_factory, data, export):
    dataset_names, image, files = EXPORTS[export]
    root = write_files(tmp_path_factory.getbasetemp() / "fuzz" / export, files | {image: IMAGE})
    corrupt_file(root / data.draw(st.sampled_from([*files, image])), data)
    dataset_name = str(root / data.draw(st.sampled_from(dataset_names)))
    with suppress(SetupError):
        str(check(dataset_name))
        for record in load_labelled(dataset_name).records:
            for left, top, right, bottom in map(get_box_corners, record["annotations"]):
                assert left <= right and top <= bottom
