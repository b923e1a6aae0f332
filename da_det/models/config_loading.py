"""Building a config from the defaults, a YAML file or model definition, and overrides."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import yaml
from detectron2.config import CfgNode, get_cfg

from da_det.config import add_da_config, merge_overrides
from da_det.detectors import DETECTORS
from da_det.errors import SetupError
from da_det.models.plugins import add_plugin_config_keys, import_module
from da_det.models.yaml_config import get_packaged_config, read_yaml_config
from da_det.utils.permissions import is_file_permitted, permit_file
from da_det.utils.safe_yaml import check_yaml_limits

__all__ = ["find_detector_family", "get_packaged_config", "load_config"]

logger = logging.getLogger(f"detectron2.{__name__}")

# Keys that hold lists of lists, although their defaults are empty.
_NESTED_LIST_KEYS = ("DA.CLASS_MAP", "TEST.EXPECTED_RESULTS")


def load_config(
    file: str | Path = "", overrides: Sequence[Any] = (), imports: Sequence[str | Path] = ()
) -> CfgNode:
    """Return a frozen config: the defaults, updated by `file` and then by `overrides`.

    Args:
        file: a YAML file, the name of a packaged one, a LazyConfig, a Hugging Face model, or a
            name in `DETECTORS`. A YAML file cannot execute code.
        overrides: KEY, VALUE, KEY, VALUE, ...
        imports: modules or .py files that register components. Their `add_*_config(cfg)`
            functions are called.
    """
    cfg = get_cfg()
    add_da_config(cfg)
    cfg.MODEL.DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    defaults = cfg.clone()
    add_plugin_config_keys(cfg, [import_module(str(name)) for name in imports])
    try:
        _check_override_limits(overrides)
        _merge_file(cfg, os.path.expanduser(file), overrides, has_plugins=bool(imports))
        merge_overrides(cfg, overrides)
        _check_list_depths(cfg, defaults)
    except RecursionError as error:
        raise SetupError(f"{file} is nested too deeply, or is its own _BASE_.") from error
    except Exception as error:  # yacs raises many exception types, and a LazyConfig may raise any.
        raise SetupError(f"Cannot use the config {file} with its overrides: {error}") from error
    cfg.DA.RELABELLED |= cfg.DA.NEW_CLASS_LAYERS
    cfg.freeze()
    return cfg


def find_detector_family(name: str) -> dict[str, str]:
    """Return the values of `DA.DETECTOR` and `DA.DEFINITION` for `name`, without the prefix.

    The result is empty if `name` is neither a detector family nor a definition that one opens.
    """
    if name in DETECTORS:
        return {"DETECTOR": name}
    definition = _make_absolute_if_exists(name)
    for family_name, family in DETECTORS.items():
        if name and family.can_open(definition):
            return {"DETECTOR": family_name, "DEFINITION": definition}
    return {}


def _merge_file(cfg: CfgNode, name: str, overrides: Sequence[Any], has_plugins: bool) -> None:
    """Merge the settings of the detector family, and then those of the file `name`, into `cfg`."""
    family_keys = find_detector_family(name)
    if family_keys:
        content: dict[str, Any] = {"DA": family_keys}
    else:
        content = read_yaml_config(name) if name else {}
    _declare_unknown_keys(cfg, content, name, has_plugins)

    for key in ("DETECTOR", "DEFINITION"):
        cfg.DA[key] = content.get("DA", {}).get(key, cfg.DA[key])
    definition = dict(zip(overrides[::2], overrides[1::2], strict=False)).get("DA.DEFINITION")
    if definition:
        cfg.DA.DEFINITION = _make_absolute_if_exists(definition)
    if cfg.DA.DETECTOR:
        _check_code_permitted(cfg, is_named_by_user=bool(family_keys or definition))
        DETECTORS[cfg.DA.DETECTOR].configure(cfg)
    cfg.merge_from_other_cfg(CfgNode(content))
    if "DA.OUTSIDE_TEACHER.MODEL" not in overrides[::2]:
        _check_teacher_permitted(cfg.DA.OUTSIDE_TEACHER.MODEL)


def _make_absolute_if_exists(name: str) -> str:
    return os.path.abspath(name) if os.path.exists(name) else name


def _check_code_permitted(cfg: CfgNode, is_named_by_user: bool) -> None:
    """Allow a YAML file to refer to executable code only if the user has named that file before.

    Thus a run directory from elsewhere executes nothing, and the user's own runs need no flag.
    """
    definition_path = os.path.realpath(cfg.DA.DEFINITION)
    if is_named_by_user:
        permit_file(definition_path)
    elif DETECTORS[cfg.DA.DETECTOR].runs_code and not is_file_permitted(definition_path):
        raise SetupError(
            f"its model is defined by {definition_path}, which is code. To execute it, add the "
            "override DA.DEFINITION with its path to the command."
        )


def _check_teacher_permitted(teacher: str) -> None:
    """Apply the rule of `_check_code_permitted` to the `teacher` that a YAML file names."""
    path = os.path.expanduser(teacher)
    can_execute_code = any(
        (family.runs_code or family.checkpoint_suffix) and family.can_open(path)
        for family in DETECTORS.values()
    )
    if can_execute_code and not is_file_permitted(path):
        raise SetupError(
            f"its teacher is {teacher}, which can execute code. To open it, add the override "
            "DA.OUTSIDE_TEACHER.MODEL with its path to the command."
        )


def _declare_unknown_keys(
    cfg: CfgNode, content: dict[str, Any], name: str, has_plugins: bool
) -> None:
    """Add the unknown keys of `content` to `cfg`, or raise an error if they may be misspellings."""
    unknown_keys = ", ".join(_add_missing_keys(cfg, content))
    if not unknown_keys:
        return
    is_dumped = "GLOBAL" in content  # Nothing reads this key, so only `cfg.dump()` writes it.
    if not (has_plugins or is_dumped):
        raise SetupError(
            f"unknown keys: {unknown_keys}. Correct them, or pass the module or .py file that "
            "uses them by --import."
        )
    logger.warning(f"Keeping keys of {name} that nothing declares: {unknown_keys}")


def _add_missing_keys(node: CfgNode, content: dict[str, Any]) -> Iterator[str]:
    """Add the keys of `content` that `node` lacks, and yield their dotted names."""
    for key, value in content.items():
        if isinstance(value, dict):
            child = node.setdefault(key, CfgNode())
            if isinstance(child, CfgNode) and not child.is_new_allowed():
                for child_key in _add_missing_keys(child, value):
                    yield f"{key}.{child_key}"
        elif key not in node:
            node[key] = node._decode_cfg_value(value)
            yield str(key)


def _check_override_limits(overrides: Sequence[Any]) -> None:
    for key, value in zip(overrides[::2], overrides[1::2], strict=False):
        if isinstance(value, str) and value.startswith("["):
            try:
                check_yaml_limits(value)
            except yaml.YAMLError:
                continue  # It is read as a Python literal, or as a string.
            except SetupError as error:
                raise SetupError(f"the value of {key} is too large: {error}") from error


def _check_list_depths(node: CfgNode, defaults: CfgNode, prefix: str = "") -> None:
    """Raise `SetupError` if a list is nested more deeply than its key's default."""
    for name, default in defaults.items():
        key = prefix + name
        if isinstance(default, CfgNode):
            _check_list_depths(node[name], default, f"{key}.")
            continue
        max_depth = 2 if key in _NESTED_LIST_KEYS else max(_get_list_depth(default), 1)
        depth = _get_list_depth(node[name])
        if depth > max_depth:
            raise SetupError(
                f"{key} is a list nested {depth} levels deep, and its limit is {max_depth}. "
                f"Its default is {default}."
            )


def _get_list_depth(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return 0
    return 1 + max(map(_get_list_depth, value), default=0)
