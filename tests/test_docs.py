"""The examples in the docs run, their tables are current, and their links and config keys exist."""

import json
import re
import runpy
import shlex
import shutil
import sys
from functools import reduce
from pathlib import Path
from unittest.mock import patch

import pytest
import tables
from command_helpers import fix_timings, write_subset
from helpers import ROOT

import da_det
from da_det.cli import main
from da_det.engine.run import load_config

PAGES = [*tables.PAGES, ROOT / "CHANGELOG.md", ROOT / "datasets/README.md"]
SMALL_SAMPLES = ["DA.SURVEY.IMAGES", "2", "DA.SELECTION.IMAGES", "12", "DA.DIVERGENCE.IMAGES", "2"]
TWO_STEPS = ["SOLVER.MAX_ITER", "2", "SOLVER.STEPS", "[]"]


def list_examples(page):
    """The Python blocks of `page` as text, and its commands as lists of tokens, in their order."""
    examples = []
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            examples.append(code)
            continue
        for line in code.replace("\\\n", "").splitlines():
            tokens = shlex.split(line, comments=True)
            # The demo has its own test, and the benchmarks need data that is not here.
            if tokens and not re.search(r"^make|da-det demo|benchmarks/|cityscapes|DATA/", line):
                examples.append(tokens)
    return examples


def run_command(tokens, monkeypatch):
    """Run a command of the docs in this process, for two steps at most."""
    program, *arguments = tokens
    if arguments[0] in ("adapt", "sweep", "tools/train_net.py"):
        arguments += TWO_STEPS + SMALL_SAMPLES
    elif arguments[0] in ("compare", "survey"):
        arguments += SMALL_SAMPLES
    if program == "da-det":
        main(arguments)
    else:
        monkeypatch.setattr(sys, "argv", arguments)
        runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")


@pytest.fixture(scope="module")
def project(demo, tmp_path_factory):
    """A directory with the files that the examples name."""
    directory = tmp_path_factory.mktemp("project")
    images = demo.run.with_name("images")
    (directory / "data").mkdir()
    write_subset(images / "clear.json", directory / "data/source.json", 0, 30)
    write_subset(demo.test, directory / "data/labelled.json", 0, 12)
    (directory / "data/fog").mkdir()
    for path in sorted((images / "hazy").iterdir())[:30]:
        shutil.copy(path, directory / "data/fog")
    shutil.copy(ROOT / "configs/demo.yaml", directory / "your.yaml")
    shutil.copy(demo.run / "original.pth", directory / "your.pth")
    da_det.export(demo.run, output=directory / "deploy")
    return directory


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(list_examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, project, demo, tmp_path, monkeypatch):
    directory = tmp_path / "project"
    if page.name == "walkthrough.md":
        shutil.copytree(demo.run, directory / "output/demo/run")
    else:
        shutil.copytree(project, directory, symlinks=True)
    monkeypatch.chdir(directory)
    fix_timings(monkeypatch, image=0.01)
    namespace = {}
    with patch.dict(da_det.METHODS), patch.dict(da_det.VALIDATORS):
        for example in list_examples(page):
            if isinstance(example, str):
                exec(example, namespace)
            else:
                run_command(example, monkeypatch)
        if page.name == "extending.md":
            overrides = ["DA.METHODS", ["mean_match"], "DA.SELECTION.VALIDATOR", "objects"]
            check_custom_components(namespace, overrides)
    if page.name == "walkthrough.md":
        targets = json.loads(Path("run3/summary.json").read_text())["targets"]
        assert [target["name"] for target in targets] == ["depot", "fog", "night"]
        assert len(namespace["instances"]) > 0


def check_custom_components(namespace, overrides):
    cfg = load_config("your.yaml", [*TWO_STEPS, *SMALL_SAMPLES])
    cfg.defrost()
    namespace["add_mean_match_config"](cfg)
    datasets = ["DATASETS.TRAIN", ["data/source.json"], "DATASETS.TARGET", ["data/fog"]]
    cfg.merge_from_list([*datasets, *overrides, "MODEL.WEIGHTS", "your.pth"])
    trainer = da_det.DomainAdaptiveTrainer(cfg)
    trainer.resume_or_load(resume=False)
    trainer.train()
    assert trainer.storage.history("loss_mean_match").latest() > 0
    assert trainer.storage.history("selection_score").latest().is_integer()


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_the_tables_are_those_of_the_results_file(page):
    results = json.loads(tables.RESULTS_PATH.read_text())
    assert tables.render_page(page.read_text(), results) == page.read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_config_keys_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]
    if page.name == "CHANGELOG.md":  # it also names keys that were removed
        return
    cfg = load_config()
    for key in re.findall(r"(?<!cfg\.)\b(?:DA|DATASETS|MODEL|SOLVER)(?:\.[A-Z_0-9]+)+", text):
        *nodes, leaf = key.split(".")
        assert leaf in reduce(dict.get, nodes, cfg), key
