"""The conversion of `ModelScores` to and from the keys that a checkpoint stores.

A table is stored as (D, 7) rows of image, class, score and box. A crowd region has the score 0.
"""

from typing import Any

import torch
from torch import Tensor

from da_det.migrations import upgrade_model_scores
from da_det.selection.scores import LabelledScores, ModelScores, TargetScores
from da_det.structures import BoxTable


def encode_scores(scores: ModelScores) -> dict[str, Any]:
    """Return `scores` as tensors and built-in values, which `weights_only` loading accepts."""
    return {
        "targets": [_encode_target(target) for target in scores.targets],
        "source_truth": _encode_table(scores.source_ground_truth),
        "source_looks": scores.source_appearance_groups,
        "labelled_scores": _encode_labelled(scores.labelled),
        "source_holdout_scores": _encode_labelled(scores.source_holdout),
        "selection_score": scores.selection_score,
    }


def decode_scores(checkpoint: dict[str, Any]) -> ModelScores | None:
    """Return the scores in a `checkpoint` of any release, or None if it has none."""
    stored = upgrade_model_scores(checkpoint)
    if "targets" not in stored:
        return None
    source_rows = stored["source_truth"]
    return ModelScores(
        targets=tuple(map(_decode_target, stored["targets"])),
        source_ground_truth=None if source_rows is None else _decode_ground_truth(source_rows),
        source_appearance_groups=stored["source_looks"],
        labelled=_decode_labelled(stored["labelled_scores"]),
        source_holdout=_decode_labelled(stored["source_holdout_scores"]),
        selection_score=stored["selection_score"],
    )


def _encode_target(target: TargetScores) -> dict[str, Any]:
    return {
        "name": target.name,
        "images": target.num_images,
        "found": _encode_table(target.detections),
        "confirming": _encode_table(target.reference_detections),
        "counts": target.expected_counts,
        "restyled": _encode_table(target.restyled_detections),
        "collapsed": target.is_collapsed,
        "familiar": _encode_table(target.scale_normalized_detections),
        "looks": target.appearance_groups,
        "teacher": _encode_table(target.teacher_detections),
    }


def _decode_target(stored: dict[str, Any]) -> TargetScores:
    return TargetScores(
        name=stored["name"],
        num_images=stored["images"],
        detections=BoxTable.from_rows(stored["found"]),
        reference_detections=BoxTable.from_rows(stored["confirming"]),
        expected_counts=stored["counts"],
        restyled_detections=_decode_optional_table(stored["restyled"]),
        is_collapsed=stored["collapsed"],
        scale_normalized_detections=_decode_optional_table(stored["familiar"]),
        appearance_groups=stored["looks"],
        teacher_detections=_decode_optional_table(stored.get("teacher")),
    )


def _encode_labelled(labelled: LabelledScores | None) -> dict[str, Any] | None:
    if labelled is None:
        return None
    return {
        "found": _encode_table(labelled.detections),
        "truth": _encode_table(labelled.ground_truth),
        "domains": labelled.domains,
        "looks": labelled.appearance_groups,
        "cross_validated": labelled.is_cross_validated,
    }


def _decode_labelled(stored: dict[str, Any] | None) -> LabelledScores | None:
    if stored is None:
        return None
    return LabelledScores(
        detections=BoxTable.from_rows(stored["found"]),
        ground_truth=_decode_ground_truth(stored["truth"]),
        domains=torch.as_tensor(stored["domains"]),
        appearance_groups=torch.as_tensor(stored["looks"]),
        is_cross_validated=stored["cross_validated"],
    )


def _encode_table(table: BoxTable | None) -> Tensor | None:
    if table is None:
        return None
    return torch.column_stack([table.image, table.label, table.score * ~table.crowd, table.boxes])


def _decode_optional_table(rows: Tensor | None) -> BoxTable | None:
    return None if rows is None else BoxTable.from_rows(rows)


def _decode_ground_truth(rows: Tensor) -> BoxTable:
    return BoxTable.from_rows(rows.index_fill(1, torch.tensor(2), 1), crowd=rows[:, 2] == 0)
