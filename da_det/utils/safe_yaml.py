"""Parsing YAML from an untrusted file, with limits on its size and nesting."""

from typing import Any

import yaml

from da_det.errors import SetupError

MAX_YAML_LENGTH = 1_000_000
MAX_YAML_DEPTH = 16
MAX_YAML_VALUES = 100_000


def parse_yaml(text: str, loader_class: type[yaml.SafeLoader] = yaml.SafeLoader) -> Any:
    """Parse one YAML document, after checking the limits with every alias expanded.

    Args:
        text: the document.
        loader_class: `yaml.SafeLoader`, or a subclass that has more constructors.

    Raises:
        SetupError: if `text` is malformed or exceeds a limit.
    """
    try:
        check_yaml_limits(text)
        return yaml.load(text, loader_class)
    except yaml.YAMLError as error:
        raise SetupError(f"it is not valid YAML: {error}") from error


def check_yaml_limits(text: str) -> None:
    """Raise `SetupError` if `text` exceeds a limit. Time is linear in its length.

    An alias can multiply a document's size, so it counts as the value that it refers to.
    """
    if len(text) > MAX_YAML_LENGTH:
        raise SetupError(f"it is longer than the limit of {MAX_YAML_LENGTH:,} characters.")
    value_count = 0
    anchored_sizes: dict[str, tuple[int, int]] = {}  # The value count and height of each anchor.
    open_collections: list[tuple[str | None, int]] = []  # The anchor and the preceding count.
    child_heights = [0]  # For each open collection, the greatest height among its children.
    for event in yaml.parse(text, yaml.SafeLoader):
        height = 0
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, value_count))
            child_heights.append(0)
            value_count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, preceding_count = open_collections.pop()
            height = child_heights.pop() + 1
            if anchor:
                anchored_sizes[anchor] = (value_count - preceding_count, height)
        elif isinstance(event, yaml.ScalarEvent):
            size = 1 + len(event.value) // 100  # A long string counts as many values.
            value_count += size
            if event.anchor:
                anchored_sizes[event.anchor] = (size, 0)
        elif isinstance(event, yaml.AliasEvent):
            # An alias inside the collection that it refers to has no size yet, and is infinite.
            is_cyclic = any(anchor == event.anchor for anchor, _ in open_collections)
            default_size = (1, MAX_YAML_DEPTH if is_cyclic else 0)
            size, height = anchored_sizes.get(event.anchor or "", default_size)
            value_count += size
        child_heights[-1] = max(child_heights[-1], height)
        if len(open_collections) + height > MAX_YAML_DEPTH:
            raise SetupError(f"it is nested deeper than the limit of {MAX_YAML_DEPTH} levels.")
        if value_count > MAX_YAML_VALUES:
            raise SetupError(
                f"it has more than the limit of {MAX_YAML_VALUES:,} values, with its aliases "
                "expanded."
            )
