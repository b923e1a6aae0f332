"""`make` selects the CPU or CUDA build. The real solver runs on a local channel."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

REPOSITORY = Path(__file__).parents[1]
NO_DRIVER = ""


def write_environment_file(directory, variants):
    """Write the project's environment.yml with a local channel that has the given `variants`.

    The channel has Python 3.13 to 3.15 and PyTorch 2.9 to 2.11. Detectron2 lacks builds for the
    newest version of each.
    """
    packages = [("python", version, "0", []) for version in ("3.13.1", "3.14.1", "3.15.0")]
    packages += [("pip", "99", "0", []), ("setuptools", "80", "0", [])]
    packages += [("torchvision", "1", "0", []), ("matplotlib-base", "1", "0", [])]
    for variant in variants:
        driver = ["__cuda >=12"] if variant == "cuda129" else []
        packages += [("pytorch", version, variant, driver) for version in ("2.9", "2.10", "2.11")]
        for python_version in ("3.13", "3.14"):
            for torch_version in ("2.9", "2.10"):
                build = f"{variant}_py{python_version}_torch{torch_version}"
                dependencies = [f"python {python_version}.*", f"pytorch {torch_version}.*"]
                packages.append(("detectron2", "0.6", build, dependencies))
    records = {
        f"{name}-{version}-{build}.conda": {
            "name": name,
            "version": version,
            "build": build,
            "build_number": 0,
            "depends": dependencies,
            "subdir": "noarch",
        }
        for name, version, build, dependencies in packages
    }
    (directory / "channel/noarch").mkdir(parents=True)
    (directory / "channel/noarch/repodata.json").write_text(json.dumps({"packages.conda": records}))
    environment = yaml.safe_load((REPOSITORY / "environment.yml").read_text())
    environment["channels"] = [(directory / "channel").as_uri()]
    (directory / "environment.yml").write_text(yaml.safe_dump(environment))


def run_solver(directory, device, driver_version, variants=("cpu", "cuda129")):
    write_environment_file(directory, variants)
    script = REPOSITORY / "tools/make_env.py"
    return subprocess.run(
        [sys.executable, script, "environment.yml", "prefix", "--dry-run", "--device", device],
        cwd=directory,
        env=os.environ | {"CONDA_OVERRIDE_CUDA": driver_version},
        capture_output=True,
        text=True,
    )


def list_make_commands(directory, *arguments, installed_device=None):
    """Return the commands that `make` would run, in a checkout with that build installed."""
    for name in ("Makefile", "environment.yml", "pyproject.toml"):
        shutil.copy(REPOSITORY / name, directory)
    if installed_device:
        (directory / ".conda").mkdir()
        for name in (".device", ".package", ".test-dependencies"):
            (directory / ".conda" / name).write_text(installed_device)
    # Only PATH is inherited, because an outer `make` exports its variables.
    return subprocess.check_output(
        ["make", "--dry-run", *arguments],
        cwd=directory,
        env={"PATH": os.environ["PATH"]},
        text=True,
    )


@pytest.mark.parametrize(
    ("device", "driver_version", "expected_message", "expected_variant"),
    [
        ("auto", NO_DRIVER, "CPU build (no NVIDIA driver", "cpu"),
        ("auto", "12.4", "CUDA build (the NVIDIA driver supports CUDA 12.4", "cuda129"),
        ("cpu", "12.4", "CPU build (DEVICE=cpu)", "cpu"),
        ("cuda", NO_DRIVER, "CUDA build (DEVICE=cuda)", "cuda129"),
    ],
)
def test_solver_selects_newest_build_for_device(
    tmp_path, device, driver_version, expected_message, expected_variant
):
    process = run_solver(tmp_path, device, driver_version)
    assert process.returncode == 0, process.stderr
    assert expected_message in process.stdout
    assert f"detectron2 0.6 {expected_variant}_py3.14_torch2.10" in process.stdout
    assert f"pytorch 2.10 {expected_variant}" in process.stdout


@pytest.mark.parametrize(
    ("driver_version", "variants"), [("11.8", ["cpu", "cuda129"]), ("12.4", ["cpu"])]
)
def test_unsolvable_cuda_build_reports_remedy(tmp_path, driver_version, variants):
    process = run_solver(tmp_path, "auto", driver_version, variants)
    assert process.returncode == 1
    message = process.stderr.splitlines()[-1]
    assert message.startswith("error: no CUDA build")
    assert f"CUDA {driver_version}" in message
    assert "make env DEVICE=cpu" in message


@pytest.mark.parametrize(
    ("installed_device", "arguments", "expected_device"),
    [(None, [], "auto"), (None, ["DEVICE=cpu"], "cpu"), ("cpu", ["DEVICE=cuda"], "cuda")],
)
def test_make_installs_requested_device(tmp_path, installed_device, arguments, expected_device):
    commands = list_make_commands(tmp_path, "env", *arguments, installed_device=installed_device)
    assert f"--device {expected_device}" in commands
    assert "--editable" in commands
    assert "ultralytics" not in commands


@pytest.mark.parametrize("arguments", [[], ["DEVICE=cpu"]])
def test_make_keeps_installed_device(tmp_path, arguments):
    assert "install" not in list_make_commands(tmp_path, "test", *arguments, installed_device="cpu")


def test_make_includes_slow_tests_on_request(tmp_path):
    assert "not slow" in list_make_commands(tmp_path, "test")
    assert "not slow" not in list_make_commands(tmp_path, "test", "SLOW=1")
