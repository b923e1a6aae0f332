"""Splitting a batch into groups that can share a call of the model."""

from collections import defaultdict
from collections.abc import Hashable, Iterable


def group_indices(keys: Iterable[Hashable]) -> list[list[int]]:
    """Return the indices of each set of equal `keys`, in the order of first appearance."""
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return list(groups.values())
