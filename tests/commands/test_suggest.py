"""The `suggest` command, with an untrained model."""

import json
import multiprocessing
import os
from pathlib import Path

import pytest

import da_det
from da_det.data.datasets import read_labelled_dataset
from da_det.selection.label_checks import are_labels_unedited


@pytest.fixture
def model(run_config, tmp_path):
    """The arguments that name the model."""
    path = tmp_path / "tiny.yaml"
    path.write_text(run_config("DA.CLASSES", ["disc", "square", "triangle"]).dump())
    return {"config": path}


def test_several_targets_share_the_suggestions(model, shapes, tmp_path):
    targets = [shapes.target_directory, shapes.test]
    result = da_det.suggest(target=targets, count=4, output=tmp_path / "out", **model)
    directories = [Path(path).parent.name for path in result["images"]]
    assert sorted(directories) == ["hazy", "hazy", "hazy_test", "hazy_test"]
    assert len(list(tmp_path.glob("out/labels/*"))) == 4


def test_exported_prelabels_are_unedited_until_a_box_is_deleted(model, shapes, tmp_path):
    result = da_det.suggest(
        target=shapes.target_directory, count=3, output=tmp_path / "out", **model
    )
    coco = json.loads(Path(result["labels"]).read_text())
    assert len(coco["annotations"]) == result["boxes"] > 0
    for num_deleted in (0, 1):
        path = tmp_path / f"out/export_{num_deleted}.json"
        path.write_text(json.dumps(coco | {"annotations": coco["annotations"][num_deleted:]}))
        dataset = read_labelled_dataset(str(path))
        assert are_labels_unedited(dataset.records, dataset.classes) == (num_deleted == 0)


def test_suggest_finishes_after_a_kill(model, shapes, tmp_path, monkeypatch):
    arguments = {"target": shapes.target_directory, "count": 3, "output": tmp_path / "out", **model}
    with monkeypatch.context() as patch:
        patch.setattr("da_det.reporting.prelabels.write_prelabels", lambda *_: os._exit(9))
        process = multiprocessing.get_context("fork").Process(
            target=da_det.suggest, kwargs=arguments
        )
        process.start()
        process.join()
    assert process.exitcode == 9
    assert len(list(tmp_path.glob("out/labels/*"))) == 3
    assert Path(da_det.suggest(**arguments)["labels"]).is_file()
    with pytest.raises(da_det.SetupError, match="exists already"):
        da_det.suggest(**arguments)
