from dataclasses import replace

import pytest

from da_det import SetupError
from da_det.config import get_default_methods
from da_det.data.domain_data import load_domain_data
from da_det.models.model_spec import ModelSpec
from da_det.planning.teacher_choice import (
    TeacherChoice,
    choose_teacher,
    get_teacher_settings,
    remove_default_teacher,
)

BACKBONE = "DA.FOUNDATION_TEACHER.BACKBONE"
REMOTE_BACKBONE = "test_vit.r160_in1k"  # the tests have no network
METHODS_WITH_TEACHER = [*get_default_methods(), "foundation_teacher"]


@pytest.fixture
def make_model(run_config, tiny_backbone):
    def make(methods=None, backbone=tiny_backbone):
        methods = methods or get_default_methods()
        return ModelSpec(run_config("DA.METHODS", methods, BACKBONE, backbone))

    return make


@pytest.fixture
def data(run_config):
    return load_domain_data(run_config())


def test_the_default_methods_get_the_teacher_and_its_time(make_model, data):
    choice = choose_teacher(make_model(), data, allows_default=True)
    assert choice.settings == {"DA.METHODS": METHODS_WITH_TEACHER}
    assert 0 < choice.estimate_seconds(300) < choice.estimate_seconds(3000)


def test_chosen_methods_get_no_teacher_and_look_for_no_backbone(make_model, data):
    model = make_model(backbone="no_such_model")
    overridden = model.add_overrides({"DA.METHODS": get_default_methods()})
    assert choose_teacher(model, data, allows_default=False) == TeacherChoice()
    assert choose_teacher(overridden, data, allows_default=True) == TeacherChoice()
    assert choose_teacher(make_model(["maf"], "no_such_model"), data, True) == TeacherChoice()


def test_a_run_goes_on_without_a_default_teacher_that_is_unusable(make_model, data):
    choices = {
        "Cannot download": choose_teacher(make_model(backbone=REMOTE_BACKBONE), data, True),
        "labelled source": choose_teacher(make_model(), replace(data, training_source=[]), True),
        "--minutes of at least": choose_teacher(make_model(), data, True, max_seconds=0.01),
    }
    for expected_reason, choice in choices.items():
        assert expected_reason in choice.omission_reason
        assert not choice.settings
        assert choice.estimate_seconds(1000) == 0


def test_a_requested_teacher_without_a_network_is_an_error(make_model, data):
    with pytest.raises(SetupError, match=r"Cannot download.*--teacher none"):
        choose_teacher(make_model(METHODS_WITH_TEACHER, REMOTE_BACKBONE), data, False)


def test_a_misspelt_backbone_is_an_error(make_model, data):
    with pytest.raises(SetupError, match="no_such_model"):
        choose_teacher(make_model().add_overrides({BACKBONE: "no_such_model"}), data, True)


def test_none_removes_the_teacher_from_a_config(make_model):
    cfg = make_model(["maf", "foundation_teacher"]).config
    assert get_teacher_settings(cfg, "none") == {"DA.METHODS": ["maf"]}


def test_only_a_default_teacher_is_removed_from_the_config_of_an_earlier_run(make_model):
    model = remove_default_teacher(make_model(METHODS_WITH_TEACHER))
    assert get_default_methods() == model.config.DA.METHODS
    model = remove_default_teacher(make_model(["maf", "foundation_teacher"]))
    assert model.config.DA.METHODS == ["maf", "foundation_teacher"]
