"""Calling functions that may not accept every keyword argument."""

from collections.abc import Callable
from inspect import signature
from typing import Any


def call_with_supported_keywords(
    function: Callable[..., Any], *arguments: Any, **keywords: Any
) -> Any:
    """Call `function` without the `keywords` that it lacks, as an override in a subclass may."""
    parameters = signature(function).parameters
    return function(*arguments, **{key: keywords[key] for key in keywords if key in parameters})
