import json
import shlex
import shutil

import pytest
import torch

import da_det
from da_det import SetupError
from da_det.cli import main
from da_det.cli.arguments import parse_arguments


@pytest.mark.slow
def test_it_ranks_the_hazy_target_above_the_clear_one(demo, trained, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "backward", None)  # nothing trains
    clear = shutil.copytree(demo.run.with_name("images") / "clear_test", tmp_path / "clear")
    (clear / "damaged.png").write_bytes(b"not an image")
    output = tmp_path / "survey"
    tokens = ["survey", "--config", trained["config"], "--weights", trained["weights"]]
    tokens += ["--source", trained["source"], "--output", output]
    tokens += ["--target", clear, "--target", f"<b>site={trained['target']}"]
    main([*map(str, tokens), "DA.SURVEY.IMAGES", "5", "DA.BFLOAT16", "False"])

    summary = json.loads((output / "summary.json").read_text())
    rows = [(x["rank"], x["name"], x["recommendation"]) for x in summary["targets"]]
    assert rows == [(1, "<b>site", "adapt"), (2, "clear", "leave")]
    assert list(summary["targets"][0]["findings"]) == ["disc", "square", "triangle"]
    assert all(summary["targets"][0]["findings"].values())

    command = summary["next_step"]["command"]
    assert capsys.readouterr().out.rstrip().endswith(command)
    arguments = parse_arguments(shlex.split(command)[1:])
    assert arguments["command"] == "adapt"
    assert arguments["target"] == [f"<b>site={trained['target']}"]
    assert arguments["weights"] == str(trained["weights"])

    report = (output / "report.html").read_text()
    assert "<b>site" not in report
    assert report.count("data:image/jpeg") == 8

    with pytest.raises(SetupError, match=r"summary\.json"):
        da_det.survey(demo.run, target=clear, output=output)
    source_free = da_det.survey(
        config=trained["config"],
        weights=trained["weights"],
        target=[clear, trained["target"]],
        output=tmp_path / "source_free",
        overrides=["DA.SURVEY.IMAGES", 0, "DA.SELECTION.IMAGES", 20, "DA.BFLOAT16", False],
    )
    assert [x["name"] for x in source_free["targets"]] == ["hazy", "clear"]
    assert "less reliable" in source_free["notes"][0]
