"""The `da-det` command, which calls the Python function of the same name and prints its result.

Nothing slow is imported before the arguments are parsed, so that `--help` returns at once.
"""

import gc
import json
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

from da_det.cli.arguments import parse_arguments
from da_det.cli.printing import print_result
from da_det.errors import SetupError
from da_det.utils.terminal import escape_unprintable

_INTERRUPTED_EXIT_CODE = 130


def main(
    tokens: Sequence[str] | None = None, load_package: Callable[[], Any] | None = None
) -> None:
    """Run one command. A `SetupError` or an `OSError` ends the process with one line of text.

    Args:
        tokens: the command line without the program's name. The default is `sys.argv[1:]`.
        load_package: executes the package's `__init__.py`, if `da_det_launcher` has deferred that.
    """
    arguments = parse_arguments(sys.argv[1:] if tokens is None else tokens)
    command_name = arguments.pop("command")
    prints_json = arguments.pop("json", False)
    warnings.filterwarnings("ignore", "torch.meshgrid")
    try:
        result = _import_command(command_name, load_package)(**arguments)
    except (SetupError, OSError, ModuleNotFoundError) as error:
        sys.exit(f"error: {escape_unprintable(error)}")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED_EXIT_CODE)
    with suppress(BrokenPipeError):  # The reader may exit early, as `head` does.
        if prints_json:
            print(json.dumps(result, default=lambda value: value.to_json()))
        else:
            print_result(command_name, result)
    if not getattr(result, "usable", True):
        sys.exit(1)


def _import_command(name: str, load_package: Callable[[], Any] | None) -> Callable[..., Any]:
    if name == "check":  # It does not need PyTorch, which the package's `__init__.py` imports.
        return import_module("da_det.commands.check").check
    if load_package:
        # The imports create a million objects that live until exit. Scanning them for cycles, now
        # and at exit, would take a third of the start-up time.
        gc.disable()
        try:
            load_package()
        finally:
            gc.freeze()
            gc.enable()
    return getattr(import_module("da_det"), name)
