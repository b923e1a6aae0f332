"""The entry point of the `da-det` command.

`import da_det` loads PyTorch and Detectron2, which takes seconds. `--help` and `check` need
neither, so this module creates the package and runs its `__init__.py` only for other commands.
"""

import sys
from functools import partial
from importlib.util import find_spec, module_from_spec


def main() -> None:
    spec = find_spec("da_det")
    assert spec and spec.loader
    package = sys.modules.setdefault("da_det", module_from_spec(spec))

    from da_det import cli

    cli.main(load_package=partial(spec.loader.exec_module, package))


if __name__ == "__main__":
    main()
