"""From the arguments of a Python call to the flags of the same command."""

from collections.abc import Mapping
from typing import Any

from da_det.utils.class_flag import format_class_names
from da_det.utils.paths import as_list


def format_flags(arguments: Mapping[str, Any]) -> list[Any]:
    """Return the command-line tokens of `arguments`, except for "overrides", which has no flag."""
    flags = {name: value for name, value in arguments.items() if name != "overrides"}
    flags["classes"] = format_class_names(as_list(flags.get("classes", ())))
    flags["import"] = flags.pop("imports", ())
    tokens = []
    for flag, values in flags.items():
        for value in values if isinstance(values, list | tuple) else [values]:
            if value not in (None, ""):
                tokens += [f"--{flag}", value]
    return tokens
