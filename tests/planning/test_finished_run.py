import json

import pytest

from da_det import SetupError
from da_det.planning.finished_run import read_finished_run
from da_det.planning.plan import read_plan


def test_a_summary_cannot_name_a_config_that_is_code(tmp_path):
    models = {"before": {"config": "payload.py", "weights": "model.pth"}}
    summary = {"format_version": 1, "verdict": "adopt", "evidence": {}, "models": models}
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    with pytest.raises(SetupError, match=r"summary\.json lists invalid model files"):
        read_finished_run(tmp_path)


@pytest.mark.parametrize(
    ("version", "message"), [(1, "is damaged"), (2, "is damaged"), (3, "is damaged"), (4, "newer")]
)
def test_a_damaged_or_newer_plan_is_named(tmp_path, version, message):
    (tmp_path / "plan.json").write_text(json.dumps({"format_version": version}))
    with pytest.raises(SetupError, match=rf"plan\.json.*{message}"):
        read_plan(tmp_path)
