"""The quirks that tools add when they export COCO, YOLO, VOC and BDD100K."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as mask_utils
from scenes import (
    IMAGE,
    SCENE,
    YOLO_BOXES,
    YOLO_NAMES,
    YOLO_POLYGONS,
    YOLO_YAML,
    get_scenes,
    load_labelled,
    make_bdd_labels,
    make_coco,
    make_kitti,
    make_voc,
    write_and_read,
    write_files,
)

from da_det import SetupError
from da_det.commands.check import check
from da_det.data.datasets import read_dataset
from da_det.data.domain_data import load_domain_data
from da_det.engine.loaders import build_domain_train_loader

YOLO_POSE = "0 .5 .5 .4 .4 .45 .45 .55 .45 .5 .6\n"


def rename_coco_keys(**changes):
    content = json.loads(make_coco())
    return {changes.get(key, key): value for key, value in content.items()}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"x.json": rename_coco_keys(annotations="annotation")}, "x.json: .*key 'annotation'"),
        ({"x.json": rename_coco_keys(images="image")}, "x.json: the key 'images' is missing"),
        ({"x.json": rename_coco_keys(categories="category")}, "x.json: it looks like labels"),
        (
            {
                "a.xml": make_voc()
                .replace("<size>", "<all><size>")
                .replace("</annot", "</all></annot")
            },
            "a.xml: its boxes are not in",
        ),
        ({"train.json": make_coco("b.png"), "val/b.png": IMAGE}, "b.png was not found"),
        ({"x.json": make_coco("b.png"), "y.json": {}, "y/b.png": IMAGE}, "b.png was not found"),
        (
            {"0a1b2c3d-a.txt": YOLO_BOXES, "99aabbcc-a.txt": YOLO_BOXES, "x.names": YOLO_NAMES},
            "both label",
        ),
        ({"a.txt": YOLO_POSE, "x.names": YOLO_NAMES}, "a.txt: its rows are ambiguous"),
        ({"a.txt": "0 .5 .5 .4 .4 .9 1", "x.names": YOLO_NAMES}, "a.txt: its rows are ambiguous"),
        ({"a.txt": "0 .5 .5 .4 .4 .9 7\n" + YOLO_POLYGONS, "x.names": YOLO_NAMES}, "ambiguous"),
        ({"a.txt": "0 .5 .5 .4 .4 1.57", "x.names": YOLO_NAMES}, "a.txt: line 1.*neither a score"),
        ({"a.txt": "2 .5 .5 .4 .4", "x.names": "a\n\nb\nc"}, "x.names: .*blank line"),
        (
            {"l/a.txt": YOLO_BOXES, "l/classes.txt": "no\nstop sign", "d.yaml": YOLO_YAML},
            "classes.txt: .*differ from .*d.yaml",
        ),
    ],
)
def test_ambiguous_input_raises_error_naming_the_file(tmp_path, files, message):
    with pytest.raises(SetupError, match=message):
        write_and_read(tmp_path, files | {"a.png": IMAGE})


@pytest.mark.parametrize(
    ("trailing_values", "config"),
    [(" 0.9 17", ""), (" .5 .5 2 0 0 0", ""), (" .5 .5 .4 .4", "task: pose\n"), (" 0.9", "")],
)
def test_yolo_box_with_trailing_values_is_not_a_polygon(tmp_path, trailing_values, config):
    files = {
        "a.txt": YOLO_BOXES.replace("\n", trailing_values + "\n"),
        "d.yaml": config + YOLO_YAML,
        "a.png": IMAGE,
    }
    assert get_scenes(write_and_read(tmp_path, files)) == [SCENE]


@pytest.mark.parametrize(
    ("row", "config", "box"),
    [
        (YOLO_POSE, "task: segment\n", [32, 16, 44, 24]),
        ("0 .4 .5 .5 .4 .6 .5 .5 .6", "", [32, 16, 48, 24]),
    ],
)
def test_yolo_polygon_is_distinguished_from_pose_by_task_or_geometry(tmp_path, row, config, box):
    files = {"a.txt": row, "d.yaml": config + YOLO_YAML, "a.png": IMAGE}
    assert get_scenes(write_and_read(tmp_path, files)) == [[("stop sign", box)]]


@given(
    orders=st.lists(st.permutations(["a", "b", "c"]), min_size=2, max_size=2),
    blank_line_index=st.integers(0, 3),
)
def test_yolo_class_lists_apply_per_directory_and_blank_lines_keep_their_index(
    tmp_path_factory, orders, blank_line_index
):
    orders = [orders[0], [*orders[1][:blank_line_index], "", *orders[1][blank_line_index:]]]
    files = {"classes.txt": "x\ny\nz"}
    for directory, order in zip("pq", orders, strict=True):
        rows = "".join(f"{order.index(name)} .5 .5 .5 .5\n" for name in "abc")
        files |= {
            f"{directory}/a.png": IMAGE,
            f"{directory}/a.txt": rows,
            f"{directory}/classes.txt": "\n".join(order),
        }
    dataset = write_and_read(tmp_path_factory.getbasetemp() / "directories", files)
    assert get_scenes(dataset) == [[(name, SCENE[0][1]) for name in "abc"]] * 2
    assert dataset.classes == orders[0]


@pytest.mark.parametrize("base", ["work", "work/datasets", "store"])
def test_data_yaml_path_resolves_against_ultralytics_directories(tmp_path, monkeypatch, base):
    files = {
        f"{base}/signs/images/train/a.png": IMAGE,
        f"{base}/signs/labels/train/a.txt": YOLO_BOXES,
    }
    files["home/.config/Ultralytics/settings.json"] = {"datasets_dir": str(tmp_path / "store")}
    files["work/configs/yolo/d.yaml"] = "path: signs\ntrain: images/train\n" + YOLO_YAML
    monkeypatch.chdir(write_files(tmp_path, files) / "work")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert get_scenes(read_dataset("configs/yolo/d.yaml", True)) == [SCENE]


def test_coco_is_used_if_yolo_labels_have_no_class_names(tmp_path):
    assert get_scenes(
        write_and_read(tmp_path, {"x.json": make_coco(), "a.txt": YOLO_BOXES, "a.png": IMAGE})
    ) == [SCENE]
    assert check(tmp_path).usable


def test_coco_ids_may_be_floats(tmp_path):
    content = json.loads(make_coco())
    for annotation in content["annotations"]:
        annotation |= {key: float(annotation[key]) for key in ("image_id", "category_id")}
    assert get_scenes(write_and_read(tmp_path, {"x.json": content, "a.png": IMAGE})) == [SCENE]


def test_degenerate_polygon_is_an_empty_mask(tmp_path, run_config):
    content = json.loads(make_coco())
    content["annotations"][0]["segmentation"] = [[20, 10, 60, 10, 60, 30, 20, 30]]
    content["annotations"][1]["segmentation"] = [[0, 5, 10, 40]]
    write_files(tmp_path / "set", {"x.json": content, "a.png": IMAGE})
    cfg = run_config(
        "DATASETS.TRAIN",
        [str(tmp_path / "set")],
        "MODEL.ROI_HEADS.NUM_CLASSES",
        2,
        "MODEL.MASK_ON",
        True,
    )
    next(iter(build_domain_train_loader(cfg)))
    polygons = [box["segmentation"][0] for box in load_domain_data(cfg).source[0]["annotations"]]
    assert mask_utils.area(mask_utils.frPyObjects(polygons, 40, 80)).tolist() == [800, 0]


@pytest.mark.parametrize("encoding", ["GBK", "Shift_JIS", "UTF-16"])
def test_xml_uses_declared_encoding(tmp_path, encoding):
    scene = [("自動車", [1, 2, 30, 40])]
    text = f'<?xml version="1.0" encoding="{encoding}"?>' + make_voc(scene)
    assert get_scenes(
        write_and_read(tmp_path, {"a.xml": text.encode(encoding), "a.png": IMAGE})
    ) == [scene]


def test_bdd100k_maps_benchmark_classes_and_preserves_custom_classes(tmp_path):
    def read_classes(*class_names):
        frames = [
            {
                "name": "a.png",
                "labels": make_bdd_labels([(name, [1, 1, 9, 9]) for name in class_names]),
            }
        ]
        dataset = write_and_read(tmp_path, {"x.json": frames, "a.png": IMAGE})
        return [
            (dataset.classes[box["category_id"]], box["iscrowd"])
            for box in dataset.get_annotations()
        ]

    actual = read_classes("other vehicle", "other person", "trailer", "bike", "car")
    assert actual == [("car", 1), ("pedestrian", 1), ("truck", 1), ("bicycle", 0), ("car", 0)]
    assert read_classes("trailer", "tractor") == [("trailer", 0), ("tractor", 0)]


def test_voc_skips_unlisted_images(tmp_path):
    files = {f"JPEGImages/{stem}.jpg": IMAGE for stem in "abcd"} | {
        f"Annotations/{stem}.xml": make_voc() for stem in "abcd"
    }
    lists = {"trainval": "a\nb", "val": "b", "test": "c", "no_test": "d 1"}
    dataset = write_and_read(
        tmp_path, files | {f"ImageSets/Main/{stem}.txt": lists[stem] for stem in lists}
    )
    splits = {Path(record["file_name"]).stem: record["split"] for record in dataset.records}
    assert splits == {"a": "train", "b": "val", "c": "test"}
    assert "d.jpg" in dataset.problems[0].cause
    assert check(tmp_path).usable


def test_line_break_in_class_name_becomes_a_space(tmp_path):
    scene = [("stop\nsign", [1, 2, 30, 40])]
    yolo_files = {"a.txt": "0 .5 .5 .5 .5", "d.yaml": 'names: ["stop\\nsign"]'}
    for index, files in enumerate(
        [{"x.json": make_coco(scene=scene)}, {"a.xml": make_voc(scene)}, yolo_files]
    ):
        assert write_and_read(tmp_path / str(index), files | {"a.png": IMAGE}).classes == [
            "stop sign"
        ]


@pytest.mark.parametrize("name", ["a.txt", "a.xml"])
def test_class_map_converts_a_class_to_ignore_regions(tmp_path, name):
    region = [1, 2, 3, 4]
    content = make_kitti() if name == "a.txt" else make_voc([*SCENE, ("DontCare", region)])
    dataset_name = str(write_files(tmp_path, {name: content, "a.png": IMAGE}))
    class_map = [["DontCare", "<ignore>"]]
    assert get_scenes(load_labelled(dataset_name, 2, class_map)) == [SCENE]
    test_set = load_labelled(dataset_name, 2, class_map, for_evaluation=True)
    assert get_scenes(test_set) == [[*SCENE, ("no", region), ("stop sign", region)]]
    assert [box["iscrowd"] for box in test_set.get_annotations()] == [0, 0, 1, 1]
