import json
import shutil
from collections import Counter
from pathlib import Path

import av
import numpy as np
import pytest
from helpers import run_python, write_edited_copy
from PIL import Image
from scenes import (
    IMAGE,
    SCENE,
    YOLO_BOXES,
    YOLO_YAML,
    encode_image,
    load_labelled,
    make_coco,
    make_voc,
    write_files,
)

from da_det import SetupError
from da_det.cli import main
from da_det.commands.check import check
from da_det.data.datasets import read_dataset


def test_counts_exclude_crowds_and_classes_without_boxes(shapes, tmp_path):
    def edit_labels(content):
        content["annotations"] = [box for box in content["annotations"] if box["image_id"] != 2]
        content["annotations"][0]["iscrowd"] = 1
        content["categories"].append({"id": 0, "name": "placeholder"})

    labels = write_edited_copy(shapes.source, tmp_path / "set.json", edit_labels)
    content = json.loads(Path(labels).read_text())
    names = {category["id"]: category["name"] for category in content["categories"]}
    counts = Counter(names[box["category_id"]] for box in content["annotations"][1:])
    result = check(labels)
    expected = {"format": "COCO JSON", "images": 10, "boxes": counts.total(), "classes": counts}
    expected |= {"ignored": 1, "background": 1, "problems": {}, "usable": True}
    assert expected.items() <= json.loads(json.dumps(result.to_json())).items()
    assert "Images: 10, 1 without objects" in str(result)


def test_problems_are_grouped_by_file(shapes, tmp_path):
    shutil.copytree(Path(shapes.source).with_suffix(""), tmp_path / "set")
    content = json.loads(Path(shapes.source).read_text())
    for image, box in enumerate([[50, 5, 30, 9], [5, 5, 0, 9], [5, 5, float("nan"), 9]], 1):
        content["annotations"].append({"image_id": image, "category_id": 1, "bbox": box})
    (tmp_path / "set.json").write_text(json.dumps(content))
    (tmp_path / "set" / "00004.png").write_text("not an image")
    (tmp_path / "set" / "00005.png").unlink()
    result = check(tmp_path / "set.json", draw=tmp_path / "drawn")
    assert {
        Path(path).name: messages[0].split(":")[0] for path, messages in result.problems.items()
    } == {
        **dict.fromkeys(["00001.png", "00002.png"], "warning"),
        **dict.fromkeys(["00003.png", "00004.png", "00005.png"], "error"),
    }
    assert not result.usable
    assert "00005.png was not found" in str(result)

    target = check(tmp_path / "set")
    assert (target.format, target.images, target.usable) == ("image folder", 9, True)
    assert list(target.problems) == [str(tmp_path / "set" / "00004.png")]


def test_boxes_are_drawn_at_their_coordinates_in_the_output_directory(tmp_path):
    write_files(tmp_path, {"images/a.png": encode_image((640, 640))})
    (tmp_path / "labels").mkdir()
    content = {"images": [{"id": 1, "file_name": "../images/a.png"}]}
    content["categories"] = [{"id": 1, "name": "../x"}]
    content["annotations"] = [{"image_id": 1, "category_id": 1, "bbox": [100, 100, 60, 80]}]
    (tmp_path / "labels" / "x.json").write_text(json.dumps(content))
    (path,) = check(tmp_path / "labels" / "x.json", draw=tmp_path / "out").drawn
    assert Path(path).parent == tmp_path / "out"
    rows, columns = np.nonzero(np.asarray(Image.open(path)).max(2)[130:] > 80)
    assert [columns.min(), columns.max(), rows.max() + 130] == pytest.approx([100, 160, 180], abs=3)


def test_registered_name_is_accepted_and_empty_directory_is_rejected(cityscapes, tmp_path):
    assert check("foggy_cityscapes_val").classes == {"person": 2, "car": 2}
    (tmp_path / "empty").mkdir()
    with pytest.raises(SetupError, match="empty holds no images"):
        check(tmp_path / "empty")


def test_checking_a_path_does_not_import_pytorch(shapes):
    code = [
        "import sys, types",  # da_det's own __init__ loads every part for a script
        "sys.modules['da_det'] = types.ModuleType('da_det')",
        "sys.modules['da_det'].__path__ = ['da_det']",
        "from da_det.commands.check import check",
        "print(check(sys.argv[1]).images, 'torch' in sys.modules)",
    ]
    assert run_python("-c", "; ".join(code), shapes.source).stdout == "10 False\n"


VIA = {"a.png9": {"filename": "a.png", "regions": [{"shape_attributes": {"name": "rect", "x": 1}}]}}
CREATE_ML = [{"image": "a.png", "annotations": [{"label": "x", "coordinates": {"x": 1, "y": 1}}]}]


@pytest.mark.parametrize(
    ("name", "content", "label_type"),
    [
        ("via.json", VIA, "VIA labels"),
        ("via.csv", "filename,region_shape_attributes\na.png,{}", "VIA labels"),
        ("_annotations.createml.json", CREATE_ML, "CreateML labels"),
        ("ann/a.png.json", {"objects": [{"classTitle": "x"}]}, "labels"),
        ("metadata.jsonl", '{"file_name": "a.png", "objects": {"bbox": [[1, 1, 5, 5]]}}', "labels"),
        ("boxes.csv", "a.png,1,1,9,9,car\n", "labels"),
        ("boxes.csv", "id,x,y,w,h\na,1,1,9,9\n", "labels"),
        ("boxes.csv", "Bild;links;oben;rechts;unten\na.png;1;1;9;9\n".encode("utf-16"), "labels"),
        ("gt/gt.txt", "1,1,10,10,20,20,1,1,1\n", "labels"),
        ("labels/other_name.txt", YOLO_BOXES, "labels"),
        ("dlib.xml", "<dataset><image file='a.png'><box top='1'/></image></dataset>", "labels"),
        ("annotations.xml", "", "an empty label file"),
        ("train.tfrecord", b"\0", "labels"),
        ("labels.xlsx", b"\0", "labels"),
    ],
)
def test_unread_label_files_are_reported(tmp_path, name, content, label_type):
    result = check(write_files(tmp_path, {"a.png": IMAGE, name: content}))
    assert (result.usable, result.unread_labels) == (False, [str(tmp_path / name)])
    assert f"{name}: error: it looks like {label_type}, and was not read. Export" in str(result)
    with pytest.raises(SetupError, match=f"{name}: it looks like {label_type}"):
        check(tmp_path / name)
    with pytest.raises(SetupError, match=f"{name}: it looks like {label_type}"):
        read_dataset(str(tmp_path), True)
    assert len(read_dataset(str(tmp_path), False).records) == 1


def test_unread_labels_make_the_command_exit_with_1(tmp_path):
    with pytest.raises(SystemExit) as exit_info:
        main(
            [
                "check",
                str(write_files(tmp_path, {"a.png": IMAGE, "a.xml": make_voc(), "via.json": VIA})),
            ]
        )
    assert exit_info.value.code == 1


def test_unused_files_and_pages_are_counted(tmp_path):
    notes = {
        "README.txt": "Rows are xmin ymin xmax ymax, such as 1 2 3 4.",
        "a.txt": "A caption with 2 numbers, 1 too many.",
        "flight.csv": "image,lat,lon,alt,yaw\na.png,48.1,11.5,30,270\n",
        "results.csv": "epoch,loss,lr,time\n1,0.5,0.1,20\n",
        "summary.json": {"images": 2, "boxes": 3, "classes": {"car": 3}},
    }
    media = dict.fromkeys(["v.MP4", "w.avi", "p.heic", "q.gif", "SegmentationClass/a.png"], "")
    write_files(tmp_path, notes | media | {"a.png": IMAGE, ".DS_Store": ""})
    page = Image.new("L", (8, 8))
    page.save(tmp_path / "stack.tif", save_all=True, append_images=[page, page])
    result = check(tmp_path)
    assert (result.images, result.clips, result.usable) == (1, 3, True)
    assert list(result.problems) == [str(tmp_path / name) for name in ("v.MP4", "w.avi")]
    assert result.unused == {
        **{".txt files": 2, ".csv files": 2, ".json files": 1, "mask images": 1},
        **{"HEIC images": 1, "GIF images": 1},
    }
    assert f"GIF images: 1, such as {tmp_path / 'q.gif'}" in str(result)
    assert read_dataset(str(tmp_path), False).unused == result.unused_files
    assert not check(tmp_path / "v.MP4").usable
    with pytest.raises(SetupError, match=r"holds no images.*HEIC images \(1\)"):
        check(tmp_path / "p.heic")

    labels = {"images": [{"id": 1, "file_name": "stack.tif"}], "annotations": [], "categories": []}
    unused = check(write_files(tmp_path, {"set.json": labels}) / "set.json").unused
    assert (unused["videos"], unused["later pages of TIFF files"]) == (2, 2)


def test_box_statistics_and_unlabelled_images_are_reported(tmp_path):
    scene = [("x", [0, 0, 2, 8]), ("x", [0, 0, 10, 10]), ("x", [0, 0, 40, 40])]
    content = json.loads(make_coco(scene=scene))
    content["images"].append({"id": 1, "file_name": "b.png"})
    write_files(tmp_path, {"x.json": content} | {f"images/{name}.png": IMAGE for name in "abc"})
    result = check(tmp_path / "x.json")
    assert "Box size in pixels: 4 to 40, median 10\nObjects per image: 0 to 3, median 1.5" in str(
        result
    )
    assert list(result.unused_files.values()) == [[str(tmp_path / "images/c.png")]]


def test_dataset_with_only_crowds_is_unusable(tmp_path):
    result = check(
        write_files(
            tmp_path, {"a.png": IMAGE, "a.xml": make_voc(object_xml="<difficult>1</difficult>")}
        )
    )
    assert not result.usable
    assert "every box is a crowd region" in str(result)


YOLO_DATASET = {
    "data.yaml": "train: images\n" + YOLO_YAML,
    "images/day/a.png": IMAGE,
    "labels/day/a.txt": YOLO_BOXES,
}


@pytest.mark.parametrize("directory", ["images", "images/drawn", "images/day", "labels/day"])
def test_draw_directory_must_be_outside_the_dataset(tmp_path, directory):
    write_files(tmp_path, YOLO_DATASET)
    with pytest.raises(SetupError, match="is inside"):
        check(tmp_path / "data.yaml", draw=tmp_path / directory)
    assert not list(tmp_path.rglob("*.jpg"))


def test_draw_preserves_existing_files_and_can_be_repeated(tmp_path):
    write_files(tmp_path, YOLO_DATASET | {"drawn/00_a.jpg": "user data"})
    for _ in range(2):
        result = check(tmp_path / "data.yaml", draw=tmp_path / "drawn")
        assert result.drawn == [str(tmp_path / "drawn/00_a_2.jpg")]
    assert (tmp_path / "drawn/00_a.jpg").read_text() == "user data"
    assert Image.open(result.drawn[0]).format == "JPEG"


def test_boxes_per_image_are_limited(tmp_path):
    write_files(tmp_path, {"a.png": IMAGE, "x.json": make_coco(scene=SCENE * 2500)})
    assert check(tmp_path).usable
    write_files(tmp_path, {"x.json": make_coco(scene=SCENE * 25_000)})
    message = "it has 50,000 boxes, and the limit is 20,000"
    result = check(tmp_path)
    assert not result.usable
    assert message in result.problems[str(tmp_path / "a.png")][0]
    with pytest.raises(SetupError, match=f"a.png: {message}"):
        load_labelled(str(tmp_path))


def test_undecodable_video_frames_are_a_warning(tmp_path):
    with av.open(tmp_path / "v.avi", "w") as container:
        stream = container.add_stream("mjpeg", 10, width=64, height=64, pix_fmt="yuvj420p")
        for index in range(6):
            (packet,) = stream.encode(av.VideoFrame.from_image(Image.new("RGB", (64, 64))))
            if index == 3:
                packet.update(bytes(packet.size))
            container.mux(packet)
    result = check(tmp_path / "v.avi")
    assert result.usable
    assert "warning: 1 of 6 frames" in result.problems[str(tmp_path / "v.avi")][0]
