"""Rendering the templates of this package as self-contained HTML pages."""

import base64
import re
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from da_det.evaluation.matching import CONFIDENT_SCORE_THRESHOLD
from da_det.reporting.box_changes import GAINED_COLOR, LOST_COLOR, UNCHANGED_COLOR


def render_page(template_name: str, summary: Mapping[str, Any], **variables: Any) -> str:
    """Return the HTML of a template, in which all values are escaped as text.

    Args:
        template_name: a file of this package.
        summary: the content of summary.json. Each key is a variable of the template.
        variables: further variables.
    """
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    target_names = [target["name"] for target in summary["targets"]]
    user_names = [*summary["classes"], *target_names, *summary.get("ap50", ())]
    environment.filters["format_commands"] = partial(_format_commands, user_names=user_names)
    environment.filters["file_name"] = lambda path: Path(path).name
    environment.filters["mean"] = lambda values: fmean(values.values()) if values else None
    environment.globals["confident_threshold"] = CONFIDENT_SCORE_THRESHOLD
    environment.globals["colors"] = {
        "gained": GAINED_COLOR,
        "lost": LOST_COLOR,
        "unchanged": UNCHANGED_COLOR,
    }
    return environment.get_template(template_name).render(summary, **variables)


def encode_data_url(media_type: str, content: bytes) -> str:
    """Return a data URL that embeds `content`, whose type is `media_type`."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _format_commands(text: str, user_names: Iterable[str]) -> Markup:
    """Escape `text`, and turn each span between backticks into a <code> element.

    Args:
        text: sentences of da_det, which may quote `user_names`.
        user_names: the names of classes and datasets, in which a backtick is a plain character.
    """
    literals = sorted((name for name in user_names if "`" in name), key=len, reverse=True)
    pattern = "|".join([*map(re.escape, literals), "`([^`]+)`"])
    markup = Markup()
    start = 0
    for match in re.finditer(pattern, text):
        if match[1]:
            markup += text[start : match.start()]
            markup += Markup('<code class="command">{}</code>').format(match[1])
            start = match.end()
    return markup + text[start:]
