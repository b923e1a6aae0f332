# make demo | test | env
#   DEVICE=cpu|cuda  Select the PyTorch build. The default is the installed build, or else cuda if
#                    there is an NVIDIA driver.
#   SLOW=1           Include the tests that are marked `slow`.
PYTHON ?= python3
PREFIX := .conda
BIN := $(PREFIX)/bin
INSTALLER := $(PREFIX)/.installer
CONSTRAINTS := $(PREFIX)/.constraints.txt
PIP_INSTALL := $(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS)

INSTALLED_DEVICE := $(shell cat $(PREFIX)/.device 2>/dev/null)
DEVICE ?= $(or $(INSTALLED_DEVICE),auto)
ifneq ($(DEVICE),$(INSTALLED_DEVICE))
.PHONY: $(PREFIX)/.device
endif

.PHONY: demo test env

demo: env
	$(BIN)/da-det demo

test: $(PREFIX)/.test-dependencies
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n auto --maxprocesses 4 \
		--dist worksteal $(if $(filter 1,$(SLOW)),,-m "not slow")

env: $(PREFIX)/.package

$(PREFIX)/.device: environment.yml
	$(PYTHON) -m pip install --quiet --upgrade --target $(INSTALLER) "py-rattler>=0.30,<1" pyyaml
	PYTHONPATH=$(INSTALLER) $(PYTHON) tools/make_env.py environment.yml $(PREFIX) --device $(DEVICE)

# The constraints prevent pip from replacing the PyTorch that Detectron2 was compiled against.
$(PREFIX)/.package: $(PREFIX)/.device pyproject.toml
	$(BIN)/python -m pip list --format freeze | grep -E '^(torch|torchvision)==' > $(CONSTRAINTS)
	$(PIP_INSTALL) --editable ".[onnx,transformers]"
	touch $@

# Ultralytics requires opencv-python, which cannot be imported on a machine without libGL.
$(PREFIX)/.test-dependencies: $(PREFIX)/.package
	$(PIP_INSTALL) --editable ".[ultralytics]" --group test
	$(BIN)/python -m pip uninstall --quiet --yes opencv-python
	$(PIP_INSTALL) --force-reinstall --no-deps opencv-python-headless
	touch $@
