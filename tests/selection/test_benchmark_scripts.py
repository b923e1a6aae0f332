"""The benchmarks of the verdict, on a pool of two tiny models."""

import json
import sys
from pathlib import Path

import labels
import pools
import pytest
import selection

from da_det.models.model_spec import ModelSpec


@pytest.mark.slow
def test_pool_of_identical_models_gets_no_decisive_verdict(
    run_config, shapes, tmp_path, monkeypatch, capsys
):
    baseline = ModelSpec(run_config("DATASETS.TEST", [shapes.target]))
    pools.store_pool(baseline, [Path(shapes.weights)], tmp_path / "pools/haze")

    def run_script(module, *arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["script", str(tmp_path / "pools"), *arguments])
        module.main()
        return json.loads(capsys.readouterr().out)

    (model,) = run_script(selection, "--plot", str(tmp_path / "plot.png"))["models"]["haze"]
    assert model["true_change"] == 0
    assert model["verdict"] != "adopt"
    results = run_script(labels, "--count", "10", "--draws", "2")["random"]["all"]
    assert (results["negligible_trials"], results["negligible_decisive_percent"]) == (2, 0)
    assert results["interval_coverage_percent"] == 100
