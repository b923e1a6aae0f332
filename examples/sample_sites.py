"""Generated data for docs/walkthrough.md: a labelled source, and images from several sites.

python examples/sample_sites.py write data
python examples/sample_sites.py correct data to_label
"""

import argparse
import json
from pathlib import Path

from PIL import Image, ImageEnhance

from da_det.data.images.synthetic import write_shapes

NUM_IMAGES = 200


def write_sites(directory):
    """Write each site as a directory of images, with its true labels in a COCO file beside it."""
    write_shapes(directory / "source", NUM_IMAGES, hazy=False, seed=10)
    write_shapes(directory / "depot", NUM_IMAGES, hazy=False, seed=11)
    write_shapes(directory / "fog", NUM_IMAGES, hazy=True, seed=12)
    write_shapes(directory / "night", NUM_IMAGES, hazy=False, seed=13)
    for path in (directory / "night").iterdir():
        ImageEnhance.Brightness(Image.open(path)).enhance(0.25).save(path)


def correct_labels(data_directory, suggest_directory):
    """Do the work of a labelling tool: write the true boxes of the suggested images."""
    true_boxes = {}  # by the content of the image file
    for labels_path in data_directory.glob("*.json"):
        content = json.loads(labels_path.read_text())
        for image in content["images"]:
            image_bytes = (labels_path.with_suffix("") / image["file_name"]).read_bytes()
            boxes = [box for box in content["annotations"] if box["image_id"] == image["id"]]
            true_boxes[image_bytes] = boxes

    content = json.loads((suggest_directory / "labels.json").read_text())
    content["annotations"] = [
        box | {"image_id": image["id"]}
        for image in content["images"]
        for box in true_boxes[(suggest_directory / "labels" / image["file_name"]).read_bytes()]
    ]
    (suggest_directory / "corrected.json").write_text(json.dumps(content))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["write", "correct"])
    parser.add_argument("directories", nargs="+", type=Path)
    args = parser.parse_args()
    {"write": write_sites, "correct": correct_labels}[args.action](*args.directories)
