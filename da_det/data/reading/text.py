"""Parsing of untrusted text, JSON, XML and YAML files, with limits on size and nesting."""

import csv
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from xml.etree import ElementTree

import yaml

PARSE_ERRORS = (
    ArithmeticError,
    AttributeError,
    ElementTree.ParseError,
    LookupError,
    MemoryError,
    OSError,
    RecursionError,
    TypeError,
    ValueError,
    csv.Error,
    yaml.YAMLError,
)
"""The exceptions raised by parsing a malformed file, or by using a value of the wrong type."""

_MAX_YAML_DEPTH = 20
_XML_ENCODING = re.compile(rb"<\?xml[^>]*\sencoding\s*=\s*[\"']([\w.-]+)")


def describe_error(error: Exception) -> str:
    """Return a message for `error`, one of `PARSE_ERRORS`, that can follow a file name."""
    if isinstance(error, KeyError):
        return f"the key {error} is missing."
    if isinstance(error, RecursionError):
        return "it is nested too deeply."
    if isinstance(error, UnicodeDecodeError):
        return f"it is not {error.encoding.upper()} ({error}). Save it in that encoding."
    if isinstance(error, MemoryError):
        return "it does not fit in memory."
    if isinstance(error, json.JSONDecodeError | ElementTree.ParseError | yaml.YAMLError):
        return f"it is truncated or has a syntax error: {' '.join(str(error).split())}"
    return str(error)


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Re-raise any of `PARSE_ERRORS` as a `ValueError` whose message starts with `prefix`."""
    try:
        yield
    except PARSE_ERRORS as error:
        raise ValueError(prefix + describe_error(error)) from error


def _read_bytes(path: str, max_mebibytes: int) -> bytes:
    if os.path.getsize(path) > max_mebibytes << 20:
        raise ValueError(f"it is larger than the limit of {max_mebibytes} MiB.")
    with open(path, "rb", buffering=0) as stream:
        return stream.read()


def read_text(path: str, max_mebibytes: int = 64) -> str:
    """Return the content of the UTF-8 file `path`, whose size may be up to `max_mebibytes`."""
    return _read_bytes(path, max_mebibytes).decode("utf-8-sig")


def read_ascii_prefix(path: str, byte_count: int = 1 << 13) -> str:
    """Return the ASCII characters in the first `byte_count` bytes of `path`, to detect its format.

    An unreadable file gives an empty string.
    """
    try:
        with open(path, "rb") as stream:
            prefix = stream.read(min(byte_count, os.path.getsize(path)))
    except OSError:
        return ""
    return prefix.replace(b"\0", b"").decode("ascii", "ignore")


def read_lines(path: str) -> list[str]:
    """Return the stripped lines of `path` that are neither blank nor comments."""
    return read_rows(path, str)


def read_rows[Row](path: str, parse_line: Callable[[str], Row]) -> list[Row]:
    """Apply `parse_line` to each line of `path` that is neither blank nor a comment."""
    rows = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        line = line.strip()
        if not line or line.startswith("# "):
            continue
        try:
            rows.append(parse_line(line))
        except PARSE_ERRORS as error:
            raise ValueError(f"line {line_number}, {line[:60]!r}: {error}") from error
    return rows


def read_json(path: str) -> Any:
    """Return the content of the JSON file `path`."""
    return json.loads(_read_bytes(path, max_mebibytes=2048))


def read_xml(path: str) -> ElementTree.Element:
    """Return the root element of the XML file `path`."""
    content = _read_bytes(path, max_mebibytes=512).lstrip()
    if b"<!ENTITY" in content:
        raise ValueError("it defines XML entities, which are not supported.")
    declaration = _XML_ENCODING.match(content)
    if declaration:  # ElementTree cannot decode multi-byte encodings such as GBK or Shift JIS.
        return ElementTree.fromstring(content.decode(declaration[1].decode()))
    return ElementTree.fromstring(content)


def read_yaml(path: str) -> Any:
    """Return the content of the YAML file `path`. Every scalar is a string, even `no` or `007`."""
    content = _read_bytes(path, max_mebibytes=1)
    depth = 0
    for event in yaml.parse(content, yaml.BaseLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        elif isinstance(event, yaml.AliasEvent):
            raise ValueError("it has YAML aliases, which are not supported. Expand them.")
        if depth > _MAX_YAML_DEPTH:
            raise ValueError(f"it is nested too deeply; the limit is {_MAX_YAML_DEPTH} levels.")
    return yaml.load(content, yaml.BaseLoader)
