from pathlib import Path

import pytest
from command_helpers import write_subset
from helpers import make_tiny_config, write_edited_copy

from da_det import SetupError
from da_det.data.domain_data import DatasetNames, build_domain_data, load_domain_data, read_datasets
from da_det.data.images.synthetic import write_shapes


def load_data(**names):
    cfg = make_tiny_config("fpn", "DA.CLASSES", ["disc", "square", "triangle"])
    return build_domain_data(read_datasets(DatasetNames(**names)), cfg)


def test_labelled_images_leave_their_target_and_are_assigned_to_it(shapes, tmp_path):
    clear_directory = str(Path(shapes.source).with_suffix(""))
    copies = write_subset(shapes.target, tmp_path / "copies.json", 0, 4)
    similar = str(write_shapes(tmp_path / "similar", 3, hazy=False, seed=9))
    data = load_data(
        targets={"hazy": shapes.target_directory, "clear": clear_directory},
        labelled={similar: "", copies: "", shapes.test: "clear"},
    )
    assert [record["domain"] for record in data.labelled] == 3 * [2] + 4 * [1] + 3 * [2]
    assert [len(target.records) for target in data.targets] == [6, 10]


def test_a_later_dataset_corrects_the_labels_of_an_earlier_one(shapes, tmp_path):
    def make_all_discs(content):
        for box in content["annotations"]:
            box["category_id"] = 1

    corrected = write_edited_copy(shapes.test, tmp_path / "corrected.json", make_all_discs)
    data = load_data(
        targets={"hazy": shapes.target_directory}, labelled={shapes.test: "", corrected: ""}
    )
    assert len(data.labelled) == 3
    assert {box["category_id"] for x in data.labelled for box in x["annotations"]} == {0}


def test_no_tile_of_a_held_out_image_trains(run_config):
    data = load_domain_data(run_config("DA.TILE", 32, "DA.SELECTION.HOLD_OUT", 0.2))
    assert data.source_holdout and all("crop" in record for record in data.source_holdout)
    training_paths = {record["file_name"] for record in data.training_source}
    assert not training_paths & {record["file_name"] for record in data.source_holdout}


def test_a_source_of_crowd_regions_alone_is_an_error(shapes, tmp_path):
    def mark_all_as_crowd(content):
        for box in content["annotations"]:
            box["iscrowd"] = 1

    crowds = write_edited_copy(shapes.source, tmp_path / "crowds.json", mark_all_as_crowd)
    with pytest.raises(SetupError, match=r"crowds\.json is a crowd region"):
        load_data(source=[crowds])
