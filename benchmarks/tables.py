#!/usr/bin/env python
"""Render the tables of results.json into the documentation.

A page marks the place of a table by the lines `<!-- table: NAME -->` and `<!-- end -->`.
"""

import json
import re
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
RESULTS_PATH = ROOT / "benchmarks" / "results.json"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TABLE_PATTERN = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def format_cell(value: Any) -> str:
    """Return `value` as text. A list has one figure for each seed, and None was not measured."""
    if isinstance(value, list):
        return ", ".join(map(format_cell, value))
    if isinstance(value, float):
        return f"{value:.1f}"
    return "" if value is None else str(value)


def render_table(table: dict[str, Any]) -> str:
    """Return an entry of results.json, with its "columns" and "rows", as a Markdown table."""
    rows = [table["columns"], ["---"] * len(table["columns"]), *table["rows"]]
    return "".join(f"| {' | '.join(map(format_cell, row))} |\n" for row in rows)


def render_page(text: str, tables: dict[str, Any]) -> str:
    """Return the page `text` with each marked table replaced by its entry in `tables`."""
    return TABLE_PATTERN.sub(lambda x: x[1] + render_table(tables[x[2]]) + x[3], text)


def main() -> None:
    tables = json.loads(RESULTS_PATH.read_text())
    for page in PAGES:
        page.write_text(render_page(page.read_text(), tables))


if __name__ == "__main__":
    main()
