"""Rules of the design that import-linter cannot state."""

import ast
import re

from helpers import ROOT

MODULES = sorted(ROOT.glob("da_det/**/*.py"))


def test_nothing_imports_the_parts_of_detectron2_that_some_builds_lack():
    pattern = r"detectron2(\.| import .*)\b(_C|model_zoo|export)\b"
    assert not [path for path in MODULES if re.search(pattern, path.read_text())]


def test_no_module_needs_the_garbage_collector():
    assert not [path for path in MODULES if "gc.collect" in path.read_text()]


def test_fewer_than_a_fifth_of_the_function_names_are_a_single_word():
    names = [
        node.name.strip("_")
        for path in MODULES
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef) and not node.name.endswith("__")
    ]
    assert sum("_" not in name for name in names) < 0.2 * len(names)
