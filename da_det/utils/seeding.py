"""Seeds that depend only on their arguments, so that a resumed run draws the same numbers."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*numbers: int) -> int:
    """Return a 32-bit seed for the non-negative `numbers`, independent of any other sequence's."""
    return int(np.random.SeedSequence([len(numbers), *numbers]).generate_state(1)[0])


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seed the CPU generators of Python, NumPy and PyTorch with `seed` until the block exits."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
