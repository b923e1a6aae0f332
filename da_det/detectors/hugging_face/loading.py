"""Loading configs, processors and weights with `transformers`, without running a model's code."""

import os
from functools import cache
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from da_det.errors import SetupError


def import_transformers() -> Any:
    """Return the `transformers` module, which is optional and takes seconds to import."""
    try:
        import transformers
    except ImportError as error:
        raise SetupError("A Hugging Face detector needs: pip install transformers") from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def is_pretrained_name(name: str) -> bool:
    """Return whether `name` is hf/OWNER/NAME, or the directory of a saved model."""
    return name.startswith("hf/") or os.path.isfile(os.path.join(name, "config.json"))


def load_pretrained(loader_class: Any, name: str, **options: Any) -> Any:
    """Return `loader_class.from_pretrained(name, **options)`, for hf/OWNER/NAME or a directory."""
    try:
        return loader_class.from_pretrained(
            name.removeprefix("hf/"), trust_remote_code=False, **options
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise SetupError(
            f"Cannot load {name}. Check the name and the connection. ({error})"
        ) from error


@cache
def load_component(auto_class_name: str, name: str) -> Any:
    """Return the cached config or processor of the model `name`. The caller must not modify it.

    Args:
        auto_class_name: such as "AutoConfig" or "AutoImageProcessor".
        name: hf/OWNER/NAME, or a directory.
    """
    return load_pretrained(getattr(import_transformers(), auto_class_name), name)


def build_untrained_model(auto_class_name: str, config: Any) -> nn.Module:
    """Return a float32 model of the auto class `auto_class_name` for `config`."""
    auto_class = getattr(import_transformers(), auto_class_name)
    try:
        return auto_class.from_config(config, dtype=torch.float32)
    except ValueError as error:
        raise SetupError(
            f"{auto_class_name} cannot build {config.name_or_path}, whose model_type is "
            f"{config.model_type}. Name an object detector."
        ) from error


def is_zero_shot(config: Any) -> bool:
    """Return whether `config` is that of a detector that is prompted with text."""
    return type(config) in import_transformers().MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING


def get_label_names(config: Any) -> list[str]:
    """Return the labels of `config` by id. A repeated name, such as "N/A", gets its id appended."""
    label_ids = sorted(config.id2label)
    if label_ids != list(range(len(label_ids))):
        raise SetupError(
            f"id2label in config.json of {config.name_or_path} must count from 0 without gaps, "
            f"but its {len(label_ids)} ids run from {label_ids[0]} to {label_ids[-1]}. Renumber "
            "them in the order of the model's outputs."
        )
    names = [config.id2label[label_id] for label_id in label_ids]
    return [
        f"{name} {label_id}" if names.count(name) > 1 else name
        for label_id, name in enumerate(names)
    ]
