"""The plot of selection scores over training steps."""

import io
from typing import Any

_BEST_COLOR = "#1f6feb"
_OTHER_COLOR = "#9aa3ad"
_MARKER_COLOR = "#cf222e"


def plot_score_curves(runs: list[dict[str, Any]]) -> bytes:
    """Return a PNG image with one curve for each run.

    Args:
        runs: best first. Each has a "history" of "step" and "selection_score", and optionally a
            "trial" that labels its curve. The "step" of the first run is circled.
    """
    from matplotlib.figure import Figure  # Slow to import, and few commands need it.
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(5.5, 3), layout="constrained")
    axes = figure.subplots()
    for rank, run in reversed(list(enumerate(runs))):
        scores = {entry["step"]: entry["selection_score"] or 0 for entry in run["history"]}
        color = _OTHER_COLOR if rank else _BEST_COLOR
        axes.plot(list(scores), list(scores.values()), "o-", color=color, markersize=4)
        if scores and "trial" in run:
            last_point = max(scores), scores[max(scores)]
            axes.annotate(run["trial"], last_point, (6, 0), textcoords="offset points", va="center")
        if rank == 0 and run.get("step") in scores:
            axes.plot(run["step"], scores[run["step"]], "o", ms=13, mfc="none", mec=_MARKER_COLOR)
            title = "The circle marks the selected model"
            axes.set_title(title, loc="right", size=9, color=_MARKER_COLOR)
    axes.set(xlabel="step (0 is the initial model)", ylabel="selection score")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=200)
    return stream.getvalue()
