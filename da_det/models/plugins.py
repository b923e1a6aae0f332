"""Users' modules, which register components and add config keys."""

import importlib
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from detectron2 import modeling
from detectron2.config import CfgNode

from da_det.config import add_da_config, get_config_value
from da_det.errors import SetupError

# The registry for each key under MODEL that names a component.
REGISTRIES = {
    "META_ARCHITECTURE": modeling.META_ARCH_REGISTRY,
    "BACKBONE.NAME": modeling.BACKBONE_REGISTRY,
    "ANCHOR_GENERATOR.NAME": modeling.ANCHOR_GENERATOR_REGISTRY,
    "PROPOSAL_GENERATOR.NAME": modeling.PROPOSAL_GENERATOR_REGISTRY,
    "RPN.HEAD_NAME": modeling.RPN_HEAD_REGISTRY,
    "ROI_HEADS.NAME": modeling.ROI_HEADS_REGISTRY,
    "ROI_BOX_HEAD.NAME": modeling.ROI_BOX_HEAD_REGISTRY,
    "ROI_MASK_HEAD.NAME": modeling.ROI_MASK_HEAD_REGISTRY,
    "ROI_KEYPOINT_HEAD.NAME": modeling.ROI_KEYPOINT_HEAD_REGISTRY,
}


def get_registered_components(cfg: CfgNode) -> dict[str, Any]:
    """Return, by name, the registered classes and functions from which `cfg` builds its model."""
    unused_keys = {
        f"ROI_{head}_HEAD.NAME" for head in ("MASK", "KEYPOINT") if not cfg.MODEL[f"{head}_ON"]
    }
    components = {}
    for key, registry in REGISTRIES.items():
        name = get_config_value(cfg.MODEL, key)
        if key in unused_keys or name in ("", "PrecomputedProposals"):
            continue
        if name not in registry:
            raise SetupError(
                f"MODEL.{key} is {name}, which is not registered. "
                "Pass the module or .py file that registers it by --import."
            )
        components[name] = registry.get(name)
    return components


def import_module(name: str) -> ModuleType:
    """Import `name`, which is a dotted module name or the path of a .py file.

    The file's directory, or else the working directory, is added to `sys.path`. Python does the
    same for a script, so that it can import the modules beside it.
    """
    path = Path(name).expanduser().resolve() if name.endswith(".py") else None
    if path and not path.is_file():
        raise SetupError(f"Cannot import {name}: there is no such file.")
    directory = str(path.parent if path else Path.cwd())
    if directory not in sys.path:
        sys.path.insert(0, directory)
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(path.stem if path else name)
    except Exception as error:
        raise SetupError(f"Cannot import {name}: {type(error).__name__}: {error}") from error
    if path and Path(getattr(module, "__file__", None) or "").resolve() != path:
        raise SetupError(f"Cannot import {name}: another module is called {path.stem}. Rename it.")
    return module


def add_plugin_config_keys(cfg: CfgNode, modules: list[ModuleType]) -> None:
    """Call each `add_*_config` function of `modules` on `cfg`, once."""
    called_functions = [add_da_config]
    for module in modules:
        for name, function in list(vars(module).items()):
            is_config_function = re.fullmatch(r"add_\w+_config", name) and callable(function)
            if not is_config_function or function in called_functions:
                continue
            called_functions.append(function)
            try:
                function(cfg)
            except Exception as error:
                raise SetupError(
                    f"{module.__name__}.{name}(cfg) failed: {type(error).__name__}: {error}"
                ) from error
