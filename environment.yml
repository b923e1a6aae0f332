# The conda packages that `make` installs in .conda/. pip installs the dependencies in
# pyproject.toml afterwards. The solver takes the newest Python and PyTorch that Detectron2 has a
# build for, and tools/make_env.py selects its CPU or CUDA variant.
name: da_det
channels:
  - conda-forge
dependencies:
  - python>=3.13
  - pytorch>=2.6
  - torchvision
  - detectron2>=0.6
  - matplotlib-base  # A dependency of Detectron2; listed so that the solver takes its latest release
  - pip>=25.1
  - setuptools<81  # Detectron2's model zoo imports pkg_resources
