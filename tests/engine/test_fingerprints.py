"""A checkpoint identifies the labelled images that its weights trained on."""

from itertools import islice
from pathlib import Path

import pytest
from helpers import run_training

from da_det.data.batches.loader import DomainLoader
from da_det.data.images.hashing import match_fingerprints


def find_matches(labels_path, checkpoint):
    paths = sorted(Path(labels_path).with_suffix("").iterdir())
    records = [{"file_name": str(path)} for path in paths]
    return match_fingerprints(records, checkpoint["labelled_digests"])


def test_fingerprints_cover_source_and_labelled_target_over_stages(run_config, shapes, tmp_path):
    quick = ("SOLVER.MAX_ITER", 1, "DA.SELECTION.PERIOD", 0, "DA.DIVERGENCE.PERIOD", 0)
    first_stage = run_training(run_config(*quick))
    assert all(find_matches(shapes.source, first_stage))
    assert not any(
        find_matches(shapes.target, first_stage) + find_matches(shapes.test, first_stage)
    )

    second_stage = run_training(
        run_config(
            *(*quick, "MODEL.WEIGHTS", str(tmp_path / "run/model_final.pth")),
            *("DATASETS.TRAIN", [], "DA.LABELLED.SET", shapes.test),
            *("OUTPUT_DIR", str(tmp_path / "second")),
        )
    )
    assert all(find_matches(shapes.source, second_stage) + find_matches(shapes.test, second_stage))
    assert not any(find_matches(shapes.target, second_stage))


@pytest.mark.parametrize("max_iter", [5, 50])
def test_only_sampled_files_of_large_dataset_are_listed(max_iter):
    large = [{"file_name": f"large/{index}", "domain": 0} for index in range(2001)]
    small = [{"file_name": f"small/{index}", "domain": -1} for index in range(30)]
    loader = DomainLoader([large + small], dict, (4, 0), seed=3)
    sampled = {record["file_name"] for batch in islice(loader, max_iter) for record in batch}
    assert loader.list_labelled_files(max_iter) == sampled | {
        record["file_name"] for record in small
    }
    assert len(loader.list_labelled_files()) == 2031
