"""From files on disk to batches of source and target images.

The readers and the checks import neither PyTorch nor Detectron2, which take seconds to load.
"""

from da_det.data import formats  # noqa: F401 (registers the readers)
