"""The labelling tools' own formats: LabelMe, CVAT, Label Studio, CSV and DOTA."""

import base64
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageDraw
from scenes import (
    CSV_HEADER,
    IMAGE,
    RANDOM_SCENES,
    SCENE,
    STUDIO_SIZE,
    YOLO_BOXES,
    YOLO_YAML,
    corrupt_file,
    encode_image,
    get_scenes,
    load_labelled,
    make_bdd_labels,
    make_coco,
    make_csv,
    make_cvat,
    make_cvat_image,
    make_dota,
    make_kitti,
    make_labelme,
    make_open_images,
    make_studio_export,
    make_studio_rectangles,
    make_studio_result,
    make_voc,
    write_and_read,
    write_files,
)

from da_det import SetupError
from da_det.commands.check import check
from da_det.data.datasets import read_dataset
from da_det.data.formats import get_box_corners

WRITERS = {
    "LabelMe": lambda scene: {"a.json": make_labelme(scene)},
    "CVAT": lambda scene: {"annotations.xml": make_cvat(make_cvat_image(scene))},
    "Label Studio": lambda scene: {
        "project.json": make_studio_export(make_studio_rectangles(scene))
    },
    "Roboflow": lambda scene: {"_annotations.csv": make_csv(scene)},
    "semicolons": lambda scene: {"x.csv": "Our boxes\n\n" + make_csv(scene, ";", ",") + ";;;\n"},
    "decimal commas": lambda scene: {"x.csv": make_csv(scene, ",", ",")},
    "Open Images": lambda scene: {"x.csv": make_open_images(scene)},
    "DOTA": lambda scene: {"a.txt": make_dota(scene)},
}


@pytest.mark.parametrize("tool", WRITERS)
@settings(max_examples=20)
@given(scene=RANDOM_SCENES)
def test_random_scene_round_trips(tmp_path_factory, tool, scene):
    root = tmp_path_factory.getbasetemp() / "exports" / tool
    dataset = write_and_read(root, WRITERS[tool](scene) | {"a.png": IMAGE})
    assert get_scenes(dataset) == [scene]
    assert not dataset.problems and not dataset.unused


@pytest.mark.parametrize("tool", WRITERS)
@settings(max_examples=60)
@given(data=st.data())
def test_corrupted_file_is_valid_or_raises_setup_error(tmp_path_factory, tool, data):
    files = WRITERS[tool](SCENE)
    root = write_files(tmp_path_factory.getbasetemp() / "damaged" / tool, files | {"a.png": IMAGE})
    corrupt_file(root / min(files), data)
    try:
        report = check(root)
    except SetupError as error:
        assert str(root) in str(error)
        return
    json.dumps(report.to_json(), allow_nan=False)
    # Both boxes are read, or the report shows that a shape or a file was not.
    assert report.boxes + report.ignored == len(SCENE) or report.problems or report.unused
    if report.usable and report.boxes:
        annotations = read_dataset(str(root), True).get_annotations()
        assert len(annotations) == report.boxes + report.ignored
        for left, top, right, bottom in map(get_box_corners, annotations):
            assert left <= right and top <= bottom


MINIMAL_RESULTS = [rectangle["value"] | STUDIO_SIZE for rectangle in make_studio_rectangles()]


def make_separate_results():
    """Return the shape, the label and a choice of each region as three results."""
    results = []
    for region_id, rectangle in enumerate(make_studio_rectangles(), 1):
        geometry = rectangle["value"]
        labels = geometry.pop("rectanglelabels")
        for fields in ({}, {"labels": labels}, {"choices": ["blurred"]}):
            results.append({"id": region_id, **make_studio_result(**geometry, **fields)})
    return results


# For each layout: the paths that a user may pass, the image, and the other files.
LAYOUTS = {
    "LabelMe separate directories": (
        [".", "labels", "labels/a.json"],
        "images/a.png",
        {"labels/a.json": make_labelme(file_name="..\\images\\a.png")},
    ),
    "LabelMe renamed": (["."], "a.png", {"a.json": make_labelme(file_name="old.png")}),
    "CVAT video task": (
        [".", "annotations.xml"],
        "images/frame_000000.PNG",
        {"annotations.xml": make_cvat(make_cvat_image(file_name="frame_000000"))},
    ),
    "Label Studio upload": (
        [".", "p.json"],
        "photos/day 1/my (1).png",
        {
            "p.json": make_studio_export(
                make_studio_rectangles(), "/data/upload/3/0a1b2c3d-my_1.png"
            )
        },
    ),
    "Label Studio local": (
        ["p.json"],
        "images/é 1.png",
        {
            "p.json": make_studio_export(
                make_separate_results(), "/data/local-files/?d=set%5C%C3%A9%201.png"
            )
        },
    ),
    "Label Studio signed": (
        ["p.json"],
        "images/99aabbcc__a.png",
        {"p.json": make_studio_export(make_studio_rectangles(), "s3://bucket/a.png?Expires=1")},
    ),
    "Label Studio JSON-MIN": (
        ["p.json"],
        "a.png",
        {"p.json": [{"image": "a.png", "label": MINIMAL_RESULTS, "annotation_id": 1}]},
    ),
    "Label Studio COCO": (
        [".", "result.json"],
        "images/a.png",
        {"result.json": make_coco("../../media/upload/3/0a1b2c3d-a.png")},
    ),
    "Label Studio VOC": (
        ["."],
        "images/a.png",
        {"Annotations/0a1b2c3d-a.xml": make_voc(file_name="0a1b2c3d-a.png")},
    ),
    "Label Studio YOLO": (
        [".", "labels"],
        "images/a.png",
        {
            "labels/99aabbcc__0a1b2c3d-a.txt": YOLO_BOXES.replace("1 0.5", "7 0.5", 1),
            "classes.txt": "no\nstop sign\n",
            "notes.json": {"categories": [{"id": 7, "name": "no"}, {"id": 0, "name": "stop sign"}]},
        },
    ),
    "CVAT VOC": (
        [".", "ImageSets/Main/default.txt"],
        "JPEGImages/day/a.png",
        {
            "Annotations/day/a.xml": make_voc(),
            "ImageSets/Main/default.txt": "day/a\n",
            "labelmap.txt": "background:0,0,0::\nno:250,50,83::\n",
        },
    ),
    "CVAT Ultralytics subsets": (
        [".", "data.yaml"],
        "images/Train/a.png",
        {
            "data.yaml": "Train: Train.txt\npath: .\n" + YOLO_YAML,
            "Train.txt": "data/images/Train/a.png",
            "labels/Train/a.txt": YOLO_BOXES,
        },
    ),
    "COCO elsewhere": ([".", "x.json"], "photos/2020/a.png", {"x.json": make_coco("C:/old/a.png")}),
    "Open Images": (
        [".", "labels/detections.csv"],
        "data/a.png",
        {
            "labels/detections.csv": make_open_images(
                [("/m/1", SCENE[0][1]), ("/m/2", SCENE[1][1])]
            )
            + "absent,/m/1,1,0,1,0,1,0\n",
            "metadata/classes.csv": "/m/1,no\n/m/2,stop sign\n",
        },
    ),
    "DOTA": (
        [".", "train/labelTxt", "train/images"],
        "train/images/a.png",
        {"train/labelTxt/a.txt": make_dota()},
    ),
    "JPEG 2000": (["."], "a.jp2", {"a.xml": make_voc()}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_loads_as_labelled_dataset_and_as_target(tmp_path, layout):
    dataset_names, image, files = LAYOUTS[layout]
    write_files(tmp_path, files | {image: IMAGE})
    Image.new("RGB", (80, 40)).save(tmp_path / image)
    for dataset_name in (str(tmp_path / dataset_name) for dataset_name in dataset_names):
        assert get_scenes(load_labelled(dataset_name)) == [SCENE], dataset_name
        assert check(dataset_name).usable
        (target,) = read_dataset(dataset_name, False).records
        assert target["file_name"] == str(tmp_path / image)
        assert "annotations" not in target


@given(angle=st.integers(-360, 360), width=st.integers(1, 12), height=st.integers(1, 12))
def test_rotated_box_gives_its_bounding_box(tmp_path_factory, angle, width, height):
    """The expected corners are rotated as complex numbers."""
    rotation = np.exp(1j * np.radians(angle))
    centre = 40 + 20j
    start = centre - rotation * (width + height * 1j) / 2  # Label Studio gives the rotated corner
    points = [start + rotation * x for x in (0, width, width + height * 1j, height * 1j)]
    xs = np.real(points)
    ys = np.imag(points)
    expected = [xs.min(), ys.min(), xs.max(), ys.max()]

    scene = [("x", [40 - width / 2, 20 - height / 2, 40 + width / 2, 20 + height / 2])]
    content = json.loads(make_coco(scene=scene))
    content["annotations"][0] |= {"segmentation": [], "attributes": {"rotation": angle}}
    extra_content = f"<attribute><name>rotation</name><value>{angle}</value></attribute>"
    (shape,) = make_studio_rectangles(scene)
    shape["value"] |= {"x": start.real / 0.8, "y": start.imag / 0.4, "rotation": angle}
    exports = {
        "coco.json": content,
        "a.xml": make_voc(scene, object_xml=f"<attributes>{extra_content}</attributes>"),
        "cvat.xml": make_cvat(make_cvat_image(scene).replace("<box", f'<box rotation="{angle}"')),
        "studio.json": make_studio_export([shape]),
        "a.txt": " ".join(f"{x.real} {x.imag}" for x in points) + " x",
    }
    for name, content in exports.items():
        root = tmp_path_factory.getbasetemp() / "rotated" / name.replace(".", "_")
        (box,) = write_and_read(root, {name: content, "a.png": IMAGE}).get_annotations()
        assert get_box_corners(box) == pytest.approx(expected), name


def test_ellipse_and_circle_bounds_match_rasterisation(tmp_path):
    pil_image = Image.new("L", (800, 400))
    ImageDraw.Draw(pil_image).ellipse((250, 150, 550, 250), 255)
    expected = np.array(pil_image.rotate(-30, center=(400, 200)).getbbox()) / 10
    shape = '<ellipse label="x" cx="40" cy="20" rx="15" ry="5" rotation="30"/>'
    value = make_studio_result(
        x=50, y=50, radiusX=18.75, radiusY=12.5, rotation=30, ellipselabels=["x"]
    )
    for name, content in {
        "x.xml": make_cvat(make_cvat_image([], extra_shapes=shape)),
        "x.json": make_studio_export([value]),
    }.items():
        (box,) = write_and_read(
            tmp_path / name[2:], {name: content, "a.png": IMAGE}
        ).get_annotations()
        assert get_box_corners(box) == pytest.approx(expected, abs=0.2)
    circle = {"label": "x", "shape_type": "circle", "points": [[40, 20], [43, 24]]}
    dataset = write_and_read(
        tmp_path / "circle", {"a.json": make_labelme([], extra_shapes=[circle]), "a.png": IMAGE}
    )
    assert get_scenes(dataset) == [[("x", [35, 15, 45, 25])]]


def test_polygons_are_masks_and_shapes_without_area_are_counted(tmp_path):
    points = [[20, 10], [60, 10], [40, 30]]
    shapes = [{"label": "x", "points": points}, {"label": "x", "shape_type": "point"}]
    extra_shapes = '<polygon label="x" points="20,10;60,10;40,30"/><tag label="night"/>'
    results = [make_studio_result(points=[[25, 25], [75, 25], [50, 75]], polygonlabels=["x"])]
    results.append(make_studio_result(x=1, y=1, width=0.3, keypointlabels=["nose"]))
    exports = {
        "a.json": make_labelme([], extra_shapes=shapes),
        "c.xml": make_cvat(make_cvat_image([], extra_shapes=extra_shapes)),
    }
    for name, content in (exports | {"s.json": make_studio_export(results)}).items():
        dataset = write_and_read(tmp_path / name[0], {name: content, "a.png": IMAGE})
        assert get_scenes(dataset) == [[("x", [20, 10, 60, 30])]]
        assert dataset.get_annotations()[0]["segmentation"] == [[20, 10, 60, 10, 40, 30]]
        assert list(check(tmp_path / name[0]).unused.values()) == [1]


def test_labelme_merges_grouped_polygons(tmp_path):
    parts = [{"label": "x", "group_id": 0, "points": [[x, 1], [x + 5, 1], [x, 9]]} for x in (1, 30)]
    dataset = write_and_read(
        tmp_path, {"a.json": make_labelme([], extra_shapes=parts), "a.png": IMAGE}
    )
    assert get_scenes(dataset) == [[("x", [1, 1, 35, 9])]]


def test_cvat_subsets_are_splits_and_labels_set_class_order(tmp_path):
    labels = [("stop sign", "any"), ("night", "tag"), ("no", "rectangle")]
    meta = "".join(
        f"<label><name>{name}</name><type>{label_type}</type></label>"
        for name, label_type in labels
    )
    mask = '<mask label="no" rle="0, 800" left="20" top="10" width="40" height="20"/>'
    content = make_cvat(
        f"<meta><project><labels>{meta}</labels></project></meta>",
        make_cvat_image([], extra_shapes=mask, subset="Train"),
        make_cvat_image(SCENE[1:], subset="Validation"),
    )
    images = {f"images/{subset}/a.png": IMAGE for subset in ("Train", "Validation")}
    dataset = write_and_read(tmp_path, images | {"annotations.xml": content}, "annotations.xml")
    assert (dataset.classes, get_scenes(dataset)) == (["stop sign", "no"], [SCENE[:1], SCENE[1:]])
    assert [record["split"] for record in dataset.records] == ["train", "val"]


def test_label_studio_skips_unfinished_tasks(tmp_path):
    tasks = [make_studio_export(make_studio_rectangles(), f"{name}.png")[0] for name in "abcd"]
    tasks[0]["annotations"] = [
        {"result": []},
        {"result": make_studio_rectangles(), "ground_truth": True},
    ]
    tasks[1]["annotations"] = [{"result": []}]
    tasks[2]["annotations"][0]["was_cancelled"] = True
    tasks[3] |= {"annotations": [], "predictions": [{"result": make_studio_rectangles()}]}
    dataset = write_and_read(
        tmp_path, {"p.json": tasks} | {f"{name}.png": IMAGE for name in "abcd"}
    )
    assert get_scenes(dataset) == [SCENE, []]
    assert "2 of its tasks" in dataset.problems[0].cause


def test_csv_reads_splits_crowds_and_empty_images(tmp_path):
    files = {"train_labels.csv": make_csv() + "b.png,80,40,,,,,\n", "a.png": IMAGE, "b.png": IMAGE}
    files |= {"x-test-annotations-bbox.csv": make_open_images().replace("\na,", "\nc,")[:-2] + "1"}
    dataset = write_and_read(tmp_path / "two", files | {"c.png": IMAGE, "unlabelled.png": IMAGE})
    assert get_scenes(dataset) == [SCENE, [], SCENE]
    assert [record["split"] for record in dataset.records] == ["train", "train", "test"]
    assert [box["iscrowd"] for box in dataset.get_annotations()] == [0, 0, 0, 1]
    files = {"_annotations.csv": make_csv(), "a.png": IMAGE, "b.png": IMAGE}
    assert get_scenes(write_and_read(tmp_path / "roboflow", files)) == [SCENE, []]


def test_dota_difficult_objects_are_ignore_regions(tmp_path):
    dataset = write_and_read(
        tmp_path, {"a.txt": make_dota().replace("no 0", "no 1"), "a.png": IMAGE}
    )
    assert [box["iscrowd"] for box in dataset.get_annotations()] == [1, 0]


TWICE_ANNOTATED_TASKS = [
    make_studio_export(make_studio_rectangles())[0] | {"annotations": [{"result": []}] * 2}
]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {
                "a.json": make_labelme(
                    extra_shapes=[{"label": "x", "shape_type": "star", "points": [[1, 1]]}]
                )
            },
            "a.json: a 'star' shape",
        ),
        ({"b.json": make_labelme(file_name="b.png")}, "image of .*b.json was not found"),
        (
            {"x.xml": make_cvat('<track label="x"><box frame="7"/></track>')},
            "frame_000007 was not found",
        ),
        (
            {"x.xml": make_cvat(make_cvat_image(extra_shapes='<box label="x"/>'))},
            "x.xml: image a.png: .*'xtl'",
        ),
        ({"x.json": TWICE_ANNOTATED_TASKS}, "x.json: image .* 2 annotations"),
        (
            {"x.json": make_studio_export([make_studio_result(rle=[1], brushlabels=["x"])])},
            "x.json: .*brush mask",
        ),
        (
            {"x.json": make_studio_export([make_studio_result(x=1, y=1, width=1, height=1)])},
            "x.json: .*0 labels",
        ),
        (
            {
                "x.json": make_studio_export([], "0a1b2c3d-b.png"),
                "p/b.png": IMAGE,
                "q/b.png": IMAGE,
            },
            "could be .*p/b.png or .*q/b.png",
        ),
        ({"x.csv": CSV_HEADER + "a.png,80,40,x,1,5,2,5,9,5,9,5"}, "x.csv: line 2 .*quote"),
        ({"x.csv": CSV_HEADER + 'a.png,80,40,x,"1,234",2,9,9'}, "x.csv: line 2: 1,234 may have"),
        ({"x.csv": CSV_HEADER + "a.png,80,40,x,1,,9,9"}, "x.csv: line 2: '' is not a number"),
        ({"x.csv": "label," + CSV_HEADER}, "x.csv: 2 of its columns could be the class"),
        ({"x.csv": "angle," + CSV_HEADER}, "x.csv: its boxes are rotated"),
        ({"x.csv": make_open_images() + "a,x,1,5,9,5,9,0"}, "x.csv: line 4: .*fractions"),
        ({"a.txt": make_dota() + "1 1 9 1 9 9 1 x 0"}, "a.txt: line 5.*DOTA row"),
        (
            {"a.xml": make_voc(), "b.png": IMAGE, "b.json": make_labelme()},
            "b.json: it looks like labels",
        ),
    ],
)
def test_ambiguous_input_raises_error_naming_the_file(tmp_path, files, message):
    with pytest.raises(SetupError, match=message):
        write_and_read(tmp_path, files | {"a.png": IMAGE})


SINGLE_FILE_WRITERS = WRITERS | {
    "COCO": lambda scene: {"x.json": make_coco(scene=scene)},
    "VOC": lambda scene: {"a.xml": make_voc(scene)},
    "KITTI": lambda scene: {"a.txt": make_kitti(scene)},
    "BDD100K": lambda scene: {"x.json": [{"name": "a.png", "labels": make_bdd_labels(scene)}]},
    "YOLO": lambda scene: {
        "a.txt": "".join(f"{index} .5 .5 .5 .5\n" for index in range(len(scene))),
        "classes.txt": "\n".join(name for name, _ in scene),
    },
}


@pytest.mark.parametrize("tool", SINGLE_FILE_WRITERS)
def test_class_names_are_normalized_and_case_variants_are_reported(tmp_path, tool):
    names = ["caf\u00e9", "cafe\u0301", "caf\u00e9\u200b", "Caf\u00e9"]
    files = SINGLE_FILE_WRITERS[tool]([(name, [20, 10, 60, 30]) for name in names])
    dataset = write_and_read(tmp_path, files | {"a.png": IMAGE})
    assert sorted(dataset.classes) == ["Café", "café"]
    assert [name for name, _ in get_scenes(dataset)[0]] == ["café", "café", "café", "Café"]
    (issue,) = dataset.problems
    assert "differ only in case" in issue.cause and not issue.fatal


@pytest.mark.parametrize(
    "files",
    [
        {"x.csv": make_csv() + "b.png,80,40,none,0,0,0,0\n"},
        {"x.csv": make_csv() + "b.png,80,40,,0.0,0.0,0.0,0.0\n"},
        {"x.csv": make_csv() + "b.png,80,40,no,-1,-1,-1,-1\n"},
        {"a.xml": make_voc(), "b.xml": make_voc([("none", [-1, -1, 0, 0])])},
        {"a.txt": YOLO_BOXES, "b.txt": "0 0 0 0 0", "d.yaml": YOLO_YAML},
    ],
)
def test_placeholder_box_is_an_image_without_objects(tmp_path, files):
    dataset = write_and_read(tmp_path, files | {"a.png": IMAGE, "b.png": IMAGE})
    assert get_scenes(dataset) == [SCENE, []]
    assert sorted(dataset.classes) == ["no", "stop sign"]


@pytest.mark.parametrize(("contributor", "is_usable"), [("Label Studio", True), ("", False)])
def test_label_studio_coco_size_may_ignore_exif_orientation(tmp_path, contributor, is_usable):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    content = json.loads(make_coco("a.jpg")) | {"info": {"contributor": contributor}}
    content["images"][0].update(width=40, height=80)
    write_files(tmp_path, {"x.json": content, "a.jpg": encode_image((40, 80), "JPEG", exif=exif)})
    assert check(tmp_path).usable == is_usable
    if is_usable:
        dataset = load_labelled(str(tmp_path))
        assert get_scenes(dataset) == [SCENE]
        assert (dataset.records[0]["width"], dataset.records[0]["height"]) == (80, 40)


def test_data_yaml_reads_splits_with_dota_labels(tmp_path):
    files = {"data.yaml": "train: ../train/images\nval: ../valid/images\n" + YOLO_YAML}
    for split, scene in (("train", SCENE), ("valid", SCENE[:1])):
        files |= {f"{split}/images/a.png": IMAGE, f"{split}/labelTxt/a.txt": make_dota(scene)}
    dataset = write_and_read(tmp_path, files, "data.yaml")
    assert get_scenes(dataset) == [SCENE, SCENE[:1]]
    assert dataset.classes == ["stop sign", "no"]
    assert [record["split"] for record in dataset.records] == ["train", "val"]
    assert not dataset.problems and not dataset.unused


def test_data_yaml_reports_labels_in_an_unknown_format(tmp_path):
    files = {"data.yaml": "train: images\n" + YOLO_YAML, "images/a.png": IMAGE}
    write_files(tmp_path, files | {"annotations/a.json": {"objects": [{"bbox": [1, 1, 9, 9]}]}})
    assert check(tmp_path / "data.yaml").unread_labels == [str(tmp_path / "annotations/a.json")]


def test_cvat_tracks_give_one_record_per_frame_of_the_job(tmp_path):
    boxes = "".join(
        f'<box frame="{frame}" outside="{outside}" xtl="{frame}" ytl="2" xbr="30" ybr="20"/>'
        for frame, outside in [(2, 0), (3, 0), (4, 1)]
    )
    meta = "<meta><job><start_frame>1</start_frame><stop_frame>4</stop_frame></job></meta>"
    files = {f"images/frame_{frame:06d}.PNG": IMAGE for frame in range(6)}
    files["annotations.xml"] = make_cvat(meta, f'<track id="0" label="x">{boxes}</track>')
    expected = [[], [("x", [2, 2, 30, 20])], [("x", [3, 2, 30, 20])], []]
    assert get_scenes(write_and_read(tmp_path, files)) == expected


def test_cvat_merges_polygons_with_one_label_and_group_id(tmp_path):
    polygons = "".join(
        f'<polygon label="{name}" group_id="{group_id}" points="{x},1;{x + 5},1;{x},9"/>'
        for name, group_id, x in [
            ("a", 1, 1),
            ("a", 1, 30),
            ("b", 1, 40),
            ("a", 0, 50),
            ("a", 0, 60),
        ]
    )
    files = {"x.xml": make_cvat(make_cvat_image([], extra_shapes=polygons)), "a.png": IMAGE}
    dataset = write_and_read(tmp_path, files)
    spans = [(name, box[0], box[2]) for name, box in get_scenes(dataset)[0]]
    assert spans == [("a", 1, 35), ("b", 40, 45), ("a", 50, 55), ("a", 60, 65)]
    assert len(dataset.get_annotations()[0]["segmentation"]) == 2


def test_label_studio_min_joins_shapes_with_separate_labels(tmp_path):
    shapes = [dict(value) for value in MINIMAL_RESULTS]
    names = [shape.pop("rectanglelabels") for shape in shapes]
    labels = [shape | {"labels": name} for shape, name in zip(shapes, names, strict=True)]
    task = {"ocr": "a.png", "bbox": shapes, "label": labels, "text": ["1", "2"], "annotation_id": 1}
    assert get_scenes(write_and_read(tmp_path, {"x.json": [task], "a.png": IMAGE})) == [SCENE]


def test_labelme_uses_embedded_image_if_the_file_is_missing(tmp_path):
    embedded_image = {"imageData": base64.b64encode(IMAGE).decode()}
    files = {"train/a.json": make_labelme() | embedded_image}
    files["val/a.json"] = make_labelme(SCENE[:1]) | embedded_image
    dataset = write_and_read(tmp_path / "set", files)
    assert get_scenes(dataset) == [SCENE, SCENE[:1]]
    assert [record["split"] for record in dataset.records] == ["train", "val"]
    assert Path(dataset.records[0]["file_name"]).read_bytes() == IMAGE
    assert len(read_dataset(str(tmp_path / "set"), False).records) == 2
    assert not list((tmp_path / "set").rglob("*.png"))


def write_archive(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return str(path)


def test_zip_archive_is_extracted_to_a_private_cache_keyed_by_content(tmp_path):
    for scene in (SCENE, SCENE[:1]):
        files = {"annotations.xml": make_cvat(make_cvat_image(scene)), "images/a.png": IMAGE}
        archive = write_archive(tmp_path / "export.zip", files | {"../../../../notes.md": "text"})
        assert get_scenes(read_dataset(archive, True)) == [scene]
    report = check(archive)
    assert (report.format, report.usable) == ("CVAT XML", True)
    assert {path.parent.name for path in tmp_path.rglob("notes.md")} == {"contents"}
    assert (tmp_path / "cache/da_det/extracted").stat().st_mode & 0o077 == 0


def test_invalid_zip_archive_error_gives_the_remedy(tmp_path):
    path = tmp_path / "export.zip"
    write_archive(path, {"annotations.xml": make_cvat(make_cvat_image())})
    with pytest.raises(SetupError, match=r"export\.zip: the archive contains no images"):
        check(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(SetupError, match=r"export\.zip: the archive is damaged"):
        check(path)
