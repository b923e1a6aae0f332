import shutil

import pytest
from helpers import ROOT

from da_det import SetupError
from da_det.models.config_loading import load_config
from da_det.planning.finished_run import FinishedRun
from da_det.planning.plan import RunDatasets
from da_det.planning.request import parse_dataset_arguments, resolve_request


@pytest.fixture
def sites(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("fog", "night", "north/images", "south/images", "a=b", "labels"):
        (tmp_path / name).mkdir(parents=True)
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["fog", "night/"], {"fog": "fog", "night": "night"}),
        (["dusk=night", "fog"], {"dusk": "night", "fog": "fog"}),
        (["north/images", "south/images"], {x: x for x in ("north/images", "south/images")}),
        (["a=b"], {"a=b": "a=b"}),  # an existing path
        (["fog", "./fog"], {"fog": "fog"}),
    ],
)
def test_each_target_gets_a_unique_name(sites, arguments, expected):
    actual = parse_dataset_arguments((), arguments, ()).targets
    assert actual == {name: str(sites / path) for name, path in expected.items()}


def test_conflicting_target_names_are_an_error(sites):
    with pytest.raises(SetupError, match="are both named fog"):
        parse_dataset_arguments((), ["fog", "fog=night"], ())
    with pytest.raises(SetupError, match=r"names no target\. The targets are: fog"):
        parse_dataset_arguments((), "fog", "night=labels")


def test_a_continued_run_adds_to_the_datasets_that_still_exist(sites, caplog):
    fog, night, labels, source = (str(sites / x) for x in ("fog", "night", "labels", "a=b"))
    previous = RunDatasets([source], {"haze": fog, "lost": str(sites / "lost")}, {labels: "haze"})
    run = FinishedRun(sites / "run", [], previous, shows_harm=False, target_models={}, plan=None)
    actual = parse_dataset_arguments((), "night", "night=north", run)
    expected_labels = {labels: "haze", str(sites / "north"): "night"}
    assert actual == RunDatasets([source], {"haze": fog, "night": night}, expected_labels)
    assert "lost, which no longer exists" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": 5, "minutes": 1}, "either --steps or --minutes"),
        ({"steps": 0}, "above 0"),
        ({"target": ()}, "by --target"),
        ({"config": None}, "--config and --weights"),
    ],
)
def test_a_bad_request_is_an_error(sites, change, message):
    arguments = {"config": "demo.yaml", "target": "fog", "output": "run"} | change
    with pytest.raises(SetupError, match=message):
        resolve_request(None, **arguments)


def test_a_config_without_training_methods_gets_the_default_ones(sites):
    shutil.copytree(ROOT / "configs", sites / "configs")
    (sites / "exported.yaml").write_text("_BASE_: configs/demo.yaml\nDA: {METHODS: [translator]}")
    request = resolve_request(
        None, config="exported.yaml", target="fog", output="run", teacher="none"
    )
    assert [*load_config().DA.METHODS, "translator"] == request.model.config.DA.METHODS
