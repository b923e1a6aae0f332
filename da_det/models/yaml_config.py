"""Reading a Detectron2 YAML config and its `_BASE_` files, without executing code."""

import ast
import io
import json
import math
import operator
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode

from da_det.errors import SetupError
from da_det.migrations import upgrade_config
from da_det.utils.safe_yaml import MAX_YAML_LENGTH, MAX_YAML_VALUES, parse_yaml

_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
}


def read_yaml_config(name: str) -> dict[str, Any]:
    """Return a YAML config's content, merged with that of its `_BASE_` files.

    Args:
        name: a path, a URL that `PathManager` opens, or the name of a packaged config.
    """
    path = Path(name)
    if not path.exists() and "://" not in name:
        name = str(get_packaged_config(name.removeprefix("configs/")))
    if path.suffix in (".pth", ".pkl"):
        raise SetupError("it is a file of weights. Pass it by --weights.")
    content = upgrade_config(_SafeConfigNode.load_yaml_with_base(name, allow_unsafe=False))
    if "_target_" in content.get("model", ()):
        raise SetupError("it is the dump of a LazyConfig. Pass that config's .py file.")
    definition = content.get("DA", {}).get("DEFINITION")
    if definition and (path.parent / definition).exists():
        content["DA"]["DEFINITION"] = str((path.parent / definition).absolute())
    return content


def get_packaged_config(name: str) -> Path:
    """Return the path of `name` in the checkout's `configs/`, or in the wheel's copy of it."""
    package_directory = Path(__file__).parents[1]
    for directory in (package_directory / "configs", package_directory.parent / "configs"):
        if (directory / name).is_file():
            return directory / name
    raise SetupError(f"There is no config {name}, neither as a file nor among da_det's own.")


class _SafeConfigNode(CfgNode):
    """Gives Detectron2's loader each file as plain values, within the limits of `parse_yaml`."""

    @classmethod
    def _open_cfg(cls, filename: str) -> io.StringIO:
        with super()._open_cfg(filename) as file:
            content = parse_yaml(file.read(MAX_YAML_LENGTH + 1), _ArithmeticLoader)
        if not isinstance(content, dict):
            raise SetupError(f"{filename} does not contain a mapping of config keys.")
        _resolve_own_weights(content, Path(filename))
        return io.StringIO(yaml.safe_dump(content))


def _resolve_own_weights(content: dict[str, Any], config_path: Path) -> None:
    """Make the config.yaml of a run or an export refer to the weights in its own directory.

    It stores their bare file name. Runs of 0.4.0 stored an absolute path, which their
    summary.json repeats, and which is out of date once the directory is copied or moved.
    """
    directory = config_path.parent
    weights = content.get("MODEL", {}).get("WEIGHTS")
    if not (weights and config_path.name == "config.yaml" and (directory / "classes.txt").exists()):
        return
    file_name = os.path.basename(weights)
    own_names = [file_name]
    with suppress(OSError, ValueError, LookupError, TypeError):
        own_names.append(json.loads((directory / "summary.json").read_bytes())["model"])
    if weights in own_names and (directory / file_name).is_file():
        content["MODEL"]["WEIGHTS"] = os.path.abspath(directory / file_name)


class _ArithmeticLoader(yaml.SafeLoader):
    """Computes the `eval` tags that hold only arithmetic, such as that of the zoo's RetinaNet."""

    def __init__(self, stream: str) -> None:
        super().__init__(stream)
        self.remaining_operations = iter(range(MAX_YAML_VALUES))

    def construct_expression(self, node: Any) -> Any:
        (text,) = self.construct_sequence(node)
        return _evaluate_expression(
            ast.parse(text, mode="eval").body, {}, self.remaining_operations
        )

    def reject_python_tag(self, _suffix: str, node: Any) -> None:
        raise SetupError(
            "it holds Python code, which is not executed. Write out its values, or for the dump "
            f"of a LazyConfig, pass its .py file.{node.start_mark}"
        )


_ArithmeticLoader.add_constructor(
    "tag:yaml.org,2002:python/object/apply:eval", _ArithmeticLoader.construct_expression
)
_ArithmeticLoader.add_multi_constructor(
    "tag:yaml.org,2002:python/", _ArithmeticLoader.reject_python_tag
)


def _evaluate_expression(
    node: ast.expr, variables: dict[str, float], remaining_operations: Iterator[int]
) -> Any:
    """Return the value of numbers, arithmetic, lists, and comprehensions over lists of numbers."""
    if next(remaining_operations, None) is None:
        raise SetupError(f"its expressions exceed the limit of {MAX_YAML_VALUES:,} values.")

    def evaluate_child(child: ast.expr, **new_variables: float) -> Any:
        return _evaluate_expression(child, variables | new_variables, remaining_operations)

    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Name(name) if name in variables:
            return variables[name]
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](float(evaluate_child(left)), float(evaluate_child(right)))
        case ast.List(items) | ast.Tuple(items):
            return [evaluate_child(item) for item in items]
        case ast.ListComp(item, [ast.comprehension(ast.Name(name), iterable, [])]):
            values = evaluate_child(iterable)
            if all(isinstance(value, int | float) for value in values):
                return [evaluate_child(item, **{name: value}) for value in values]
    raise SetupError(f"it holds Python code, which is not executed. Write out {ast.unparse(node)}.")
