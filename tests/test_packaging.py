"""The wheel contains the whole package and declares what the package imports."""

import ast
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

REPOSITORY = Path(__file__).parents[1]
# Detectron2's installation provides these.
DETECTRON2_MODULES = {"detectron2", "fvcore", "iopath", "omegaconf", "torch", "torchvision", "yacs"}


def list_imported_modules():
    """Return the top-level names of all absolute imports in da_det/."""
    names = set()
    for path in REPOSITORY.glob("da_det/**/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                names.add(node.module)
    return {name.partition(".")[0] for name in names}


def test_wheel_contains_all_package_files_and_configs(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(command, cwd=REPOSITORY, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        actual = {name for name in wheel.namelist() if ".dist-info/" not in name}
    expected = {"da_det_launcher.py"}
    for path in [*REPOSITORY.glob("da_det/**/*"), *REPOSITORY.glob("configs/**/*")]:
        if path.is_file() and "__pycache__" not in path.parts:
            name = path.relative_to(REPOSITORY).as_posix()
            expected.add(re.sub("^configs/", "da_det/configs/", name))
    assert actual == expected


def test_imported_libraries_are_declared():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    declared = set()
    for requirements in [project["dependencies"], *project["optional-dependencies"].values()]:
        declared.update(canonicalize_name(Requirement(text).name) for text in requirements)
    distributions = packages_distributions()
    modules = list_imported_modules() - sys.stdlib_module_names - DETECTRON2_MODULES - {"da_det"}
    assert "PIL" in modules
    undeclared = {
        module
        for module in modules
        if declared.isdisjoint(map(canonicalize_name, distributions.get(module, [module])))
    }
    assert undeclared == set()
