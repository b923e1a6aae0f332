"""One annotated image, and serialisers that write any list of boxes in each annotation format."""

import csv
import io
import json
from xml.sax.saxutils import quoteattr

from helpers import make_tiny_config
from hypothesis import strategies as st
from PIL import Image

from da_det.data.datasets import merge_labelled_datasets, read_dataset, read_labelled_dataset
from da_det.data.formats import get_box_corners


def load_labelled(name, num_classes=2, class_map=(), for_evaluation=False):
    """The dataset as a run would train on it, or score on it."""
    cfg = make_tiny_config(
        "fpn", "MODEL.ROI_HEADS.NUM_CLASSES", num_classes, "DA.CLASS_MAP", class_map
    )
    datasets = {name: read_labelled_dataset(name, for_evaluation)}
    return merge_labelled_datasets(datasets, cfg, for_evaluation=for_evaluation)


def encode_image(size=(80, 40), format="PNG", **options):
    buffer = io.BytesIO()
    Image.new("RGB", size).save(buffer, format, **options)
    return buffer.getvalue()


IMAGE = encode_image()
# A scene is a list of (class name, XYXY box) in IMAGE.
SCENE = [("no", [20, 10, 60, 30]), ("stop sign", [0, 5, 10, 40])]
YOLO_NAMES = "stop sign\nno\n"
YOLO_YAML = "names: [stop sign, no]\n"
YOLO_BOXES = "1 0.5 0.5 0.5 0.5\n0 0.0625 0.5625 0.125 0.875\n"
YOLO_POLYGONS = "1 .25 .25 .75 .25 .5 .75\n0 0 .125 .125 .125 .125 1 0 1 0 .125\n"
CSV_HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
STUDIO_SIZE = {"original_width": 80, "original_height": 40}


def make_voc(scene=SCENE, file_name="stale.jpg", object_xml=""):
    objects = "".join(
        f"<object><name>{name}</name>{object_xml}<bndbox><xmin>{x1 + 1}</xmin>"
        f"<ymin>{y1 + 1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
        for name, (x1, y1, x2, y2) in scene
    )
    size = "<size><width>80</width><height>40</height></size>"
    return f"<annotation><filename>{file_name}</filename>{size}{objects}</annotation>"


def make_kitti(scene=SCENE):
    return "".join(
        f"{name} 0.0 0 -1.5 {x1} {y1} {x2} {y2} 1 1 1 1 1 1 0\n"
        for name, (x1, y1, x2, y2) in [*scene, ("DontCare", [1, 2, 3, 4])]
    )


def make_coco(file_name="a.png", scene=SCENE):
    names = sorted({name for name, _ in scene})
    annotations = []
    for name, (x1, y1, x2, y2) in scene:
        box = [x1, y1, x2 - x1, y2 - y1]
        annotations.append({"id": 0, "image_id": 0, "category_id": names.index(name), "bbox": box})
    images = [{"id": 0, "file_name": file_name, "width": None, "height": None}]
    categories = [{"id": index, "name": name} for index, name in enumerate(names)]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories})


def make_bdd_labels(scene=SCENE):
    labels = [
        {"category": name, "box2d": {"x1": x1, "y1": y1, "x2": x2 - 1, "y2": y2 - 1}}
        for name, (x1, y1, x2, y2) in scene
    ]
    return [*labels, {"category": "lane", "poly2d": []}]


def make_labelme(scene=SCENE, file_name="a.png", extra_shapes=()):
    shapes = [
        {"label": name, "shape_type": "rectangle", "points": [[x2, y1], [x1, y2]], "group_id": None}
        for name, (x1, y1, x2, y2) in scene
    ]
    return {
        "imageData": None,
        "shapes": [*shapes, *extra_shapes],
        "imagePath": file_name,
        "imageWidth": 80,
        "imageHeight": 40,
    }


def make_cvat_image(scene=SCENE, file_name="a.png", extra_shapes="", subset=""):
    shapes = "".join(
        f'<box label={quoteattr(name)} xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}">'
        '<attribute name="colour">red</attribute></box>'
        for name, (x1, y1, x2, y2) in scene
    )
    attributes = f'name="{file_name}" subset="{subset}" width="80" height="40"'
    return f"<image {attributes}>{shapes}{extra_shapes}</image>"


def make_cvat(*elements):
    return f"<annotations><version>1.1</version>{''.join(elements)}</annotations>"


def make_studio_result(**value):
    return STUDIO_SIZE | {"value": value}


def make_studio_rectangles(scene=SCENE):
    results = []
    for name, (x1, y1, x2, y2) in scene:
        size = {"width": (x2 - x1) / 0.8, "height": (y2 - y1) / 0.4}
        results.append(make_studio_result(x=x1 / 0.8, y=y1 / 0.4, **size, rectanglelabels=[name]))
    return results


def make_studio_export(results, url="/data/upload/3/0a1b2c3d-a.png"):
    return [{"id": 1, "data": {"photo": url}, "annotations": [{"result": results}]}]


def make_csv(scene=SCENE, delimiter=",", decimal_mark="."):
    stream = io.StringIO()
    writer = csv.writer(stream, delimiter=delimiter)
    writer.writerow(CSV_HEADER.strip().split(","))
    for name, box in scene:
        writer.writerow(["a.png", 80, 40, name, *(f"{value}{decimal_mark}0" for value in box)])
    return stream.getvalue()


def make_open_images(scene=SCENE):
    rows = [
        f"a,{name},1,{x1 / 80},{x2 / 80},{y1 / 40},{y2 / 40},0\n"
        for name, (x1, y1, x2, y2) in scene
    ]
    return "ImageID,LabelName,Confidence,XMin,XMax,YMin,YMax,IsGroupOf\n" + "".join(rows)


def make_dota(scene=SCENE):
    rows = [
        f"{x1} {y1} {x2} {y1} {x2} {y2} {x1} {y2} {name} 0\n" for name, (x1, y1, x2, y2) in scene
    ]
    return "imagesource:drone\ngsd:null\n" + "".join(rows)


def write_files(root, files):
    """Write each value of `files` as bytes, as text, or else as JSON. Return `root`."""
    for name, content in files.items():
        if not isinstance(content, str | bytes):
            content = json.dumps(content)
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def write_and_read(root, files, dataset_name="."):
    return read_dataset(str(write_files(root, files) / dataset_name), True)


def get_scenes(dataset):
    """Return the scene of each record, with coordinates rounded to six decimals."""
    scenes = []
    for record in dataset.records:
        scene = []
        for annotation in record["annotations"]:
            box = [round(value, 6) for value in get_box_corners(annotation)]
            scene.append((dataset.classes[annotation["category_id"]], box))
        scenes.append(scene)
    return scenes


def corrupt_file(path, data):
    """Replace a few bytes of `path`, as drawn from Hypothesis' `data`."""
    content = path.read_bytes()
    start = data.draw(st.integers(0, len(content)))
    end = start + data.draw(st.integers(0, 6))
    replacement = data.draw(_TOKENS | st.binary(max_size=3))
    path.write_bytes(content[:start] + replacement + content[end:])


_TOKENS = st.sampled_from([b"null", b"[]", b"{}", b"-", b"1e999", b"nan", b'""', b"\n", b"\0"])
_INTERVALS = st.lists(st.integers(0, 20), min_size=2, max_size=2, unique=True).map(sorted)
_BOXES = st.builds(lambda x, y: [4 * x[0], 2 * y[0], 4 * x[1], 2 * y[1]], _INTERVALS, _INTERVALS)
_CLASS_NAMES = st.from_regex(r"[a-zé车]{1,4}( [a-z]{1,3})?", fullmatch=True)
RANDOM_SCENES = st.lists(st.tuples(_CLASS_NAMES, _BOXES), min_size=1, max_size=4)
