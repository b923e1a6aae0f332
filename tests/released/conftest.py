"""Fixtures that restore the files and runs of a release. make_archive.py creates the archives."""

import hashlib
import json
import shutil
import tarfile
from functools import cache
from pathlib import Path

import pytest
import torch

ARCHIVED_WORKING_DIRECTORY = "/tmp/da_det_release"


@pytest.fixture(scope="session")
def extract_archive(tmp_path_factory):
    """A function from a version to the read-only directory with its archive's content."""

    @cache
    def extract(version):
        directory = tmp_path_factory.mktemp("released")
        with tarfile.open(Path(__file__).with_name(f"{version}.tar.xz")) as archive:
            archive.extractall(directory, filter="data")
        return directory

    return extract


@pytest.fixture
def version():
    """The default release. `pytest.mark.parametrize` overrides it."""
    return "0.4.0"


@pytest.fixture
def project_directory(version, extract_archive, tmp_path, monkeypatch):
    """The working directory, with the release's docs, examples, datasets and initial model."""
    directory = tmp_path.resolve() / "project"
    runs = shutil.ignore_patterns("finished", "stopped")
    shutil.copytree(extract_archive(version), directory, ignore=runs)
    monkeypatch.chdir(directory)
    return directory


@pytest.fixture
def restore_run(version, extract_archive, project_directory):
    """A function that copies an archived run, as if it had been created in `project_directory`."""
    replacements = {ARCHIVED_WORKING_DIRECTORY: str(project_directory)}
    for text in json.loads(Path("hashed.json").read_text()):
        new_text = text.replace(ARCHIVED_WORKING_DIRECTORY, str(project_directory))
        replacements[compute_digest(text)] = compute_digest(new_text)

    def restore(run_name, destination=None):
        run_directory = project_directory / (destination or run_name)
        shutil.copytree(extract_archive(version) / run_name, run_directory)
        for path in run_directory.rglob("*"):
            if path.suffix in (".json", ".yaml"):
                path.write_text(replace_strings(path.read_text(), replacements))
            elif path.suffix == ".pth" and ARCHIVED_WORKING_DIRECTORY.encode() in path.read_bytes():
                torch.save(replace_strings(torch.load(path), replacements), path)
        return run_directory

    return restore


def compute_digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


def replace_strings(value, replacements):
    """Apply `replacements` to every string in nested dicts, lists and tuples."""
    if type(value) is dict:
        return dict(replace_strings(list(value.items()), replacements))
    if type(value) in (list, tuple):
        return type(value)(replace_strings(item, replacements) for item in value)
    if isinstance(value, str):
        for old, new in replacements.items():
            value = value.replace(old, new)
    return value
