"""The hook through which any method runs a job before training, and the declared record keys."""

from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
import torch
from helpers import ALL_METHODS, build_tiny_model
from torch.testing import assert_close

import da_det
from da_det import SetupError, structures
from da_det.engine import run
from da_det.evaluation.inference import build_ground_truth_table
from da_det.methods import Job, JobCache, JobResult
from da_det.structures import BoxTable


class FileNameJob(Job):
    """Attaches each image's file name, and restricts training to the first four images."""

    num_model_requests = 0

    def run(self, get_initial_model, get_survey):
        cache = JobCache(self.context.cache_directory / "names.pth", key="1")
        if "names" not in cache:
            assert not get_initial_model().model.training
            assert get_survey().source_labels_per_image > 0
            FileNameJob.num_model_requests += 1
            (target,) = self.context.data.targets
            cache.update(names=[Path(record["file_name"]).name for record in target.records])
        return JobResult(
            summary={"Names": f"{len(cache['names'])} files"},
            attachments={"name": [cache["names"]]},
            target_indices=[[0, 1, 2, 3]],
            training_fingerprints=["exact:teacher"],
        )


class FileNameMethod(da_det.Method):
    job = FileNameJob
    record_keys = ("name",)
    reads_target = False
    received = None

    def change_batch(self, batch):
        self.received.extend((record["name"], record["file_name"]) for record in batch[2:])
        return batch


@pytest.fixture
def received(monkeypatch):
    monkeypatch.setitem(da_det.METHODS, "file_name", FileNameMethod)
    monkeypatch.setattr(FileNameJob, "num_model_requests", 0)
    monkeypatch.setattr(FileNameMethod, "received", [])
    return FileNameMethod.received


def test_job_runs_once_and_its_data_reaches_records_after_resume(received, run_config, shapes):
    overrides = ("DA.METHODS", ["file_name"], "SOLVER.IMS_PER_BATCH", 4)
    run.train(run_config(*overrides, "SOLVER.MAX_ITER", 2))
    cfg = run_config(*overrides, "SOLVER.MAX_ITER", 4)
    run.train(cfg, resume=True)
    assert FileNameJob.num_model_requests == 1
    assert all(name == Path(path).name for name, path in received)
    first_names = sorted(path.name for path in Path(shapes.target_directory).iterdir())[:4]
    assert Counter(name for name, _ in received) == dict.fromkeys(first_names, 2)
    assert "exact:teacher" in torch.load(f"{cfg.OUTPUT_DIR}/model_final.pth")["labelled_digests"]


def test_job_with_foreign_loader_raises(received, run_config):
    model = build_tiny_model(run_config("DA.METHODS", ["file_name"]))
    with pytest.raises(SetupError, match=r"FileNameMethod.*build_domain_train_loader"):
        da_det.take_survey(model, loader=[])


def test_cache_discards_other_key_and_keeps_foreign_file(tmp_path):
    path = tmp_path / "cache.pth"
    JobCache(path, "first").update(value=1)
    assert JobCache(path, "first")["value"] == 1
    assert "value" not in JobCache(path, "second")
    assert JobCache(path, "second", get_legacy_key=lambda: "first")["value"] == 1
    torch.save({"model": {}}, path)
    with pytest.raises(SetupError, match="not a cache file"):
        JobCache(path, "first")


def test_attached_boxes_follow_mapper_augmentation(run_config, shapes):
    """The target's annotations are attached, and a loader with them as its source is the oracle."""
    sizes = ("INPUT.MIN_SIZE_TRAIN", [48, 80])
    oracle = da_det.build_domain_train_loader(run_config(*sizes, "DATASETS.TRAIN", [shapes.target]))
    table = build_ground_truth_table(list(oracle.dataset.pools[0]))
    loader = da_det.build_domain_train_loader(run_config(*sizes))
    loader.attach_to_targets({"discs": [table[table.label == 0]], "all": [table]})
    for actual, expected in zip(loader.sample(1, 10), oracle.sample(0, 10), strict=True):
        assert torch.equal(actual["image"], expected["image"])
        assert "instances" not in actual
        instances = expected["instances"]
        for key, rows in (("all", instances), ("discs", instances[instances.gt_classes == 0])):
            assert_close(actual[key].pred_boxes.tensor, rows.gt_boxes.tensor)
            assert torch.equal(actual[key].pred_classes, rows.gt_classes)


@pytest.mark.parametrize(
    ("indices", "expected"),
    [(range(10), [30] + [10] * 9), ([0, 5, 6, 7, 8], [40, 0, 0, 0, 0, 20, 20, 20, 20, 0])],
)
def test_target_image_with_rare_class_is_oversampled(indices, expected, run_config):
    """The repeat factor is the square root of the ratio of class counts: 9 or 4."""
    loader = da_det.build_domain_train_loader(run_config("SOLVER.IMS_PER_BATCH", 2))
    rows = [[index, int(index == 0), 1, 0, 0, 1, 1] for index in range(10)]
    loader.restrict_targets([indices])
    loader.repeat_rare_classes([BoxTable.from_rows(rows)])
    counts = Counter(batch[1]["file_name"] for batch in islice(loader, 120))
    assert [counts[record["file_name"]] for record in loader.dataset.pools[1]] == expected


@pytest.mark.parametrize("name", ALL_METHODS)
def test_method_adds_only_declared_record_keys(name, run_config, storage):
    plain_batch = next(iter(da_det.build_domain_train_loader(run_config())))
    cfg = run_config("DA.METHODS", [name])
    model = build_tiny_model(cfg)
    loader = da_det.build_domain_train_loader(cfg)
    da_det.take_survey(model, loader, images=0)
    (method,) = model.methods.values()
    batch = method.change_batch(next(iter(loader)))
    added_keys = set().union(*batch) - set().union(*plain_batch)
    shared_keys = {value for key, value in vars(structures).items() if key.endswith("_KEY")}
    assert added_keys <= shared_keys | set(method.record_keys)
