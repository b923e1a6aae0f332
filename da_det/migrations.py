"""Upgrades from every stored format of an earlier release to today's.

Each function takes stored plain values and returns them in the current format. No other module
knows what an earlier release wrote.
"""

import os
import zlib
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

PLAN_VERSION = 3
SUMMARY_VERSION = 1

REMOVED_CONFIG_KEYS = (
    "DA.DEPLOYMENT",
    "DA.LABELLED.LEAVE_OUT",
    "DA.MEAN_TEACHER.IGNORE_UNSURE",
    "DA.OUTSIDE_TEACHER.CACHE",
)
"""Keys that stored configs may have, and that nothing reads any more."""


def upgrade_config(content: dict[str, Any]) -> dict[str, Any]:
    """Delete the `REMOVED_CONFIG_KEYS` from the nested `content` of a config, and return it."""
    for key in REMOVED_CONFIG_KEYS:
        *parents, leaf = key.split(".")
        node: Any = content
        for parent in parents:
            node = node.get(parent) if isinstance(node, dict) else None
        if isinstance(node, dict):
            node.pop(leaf, None)
    return content


def upgrade_model_scores(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return a scored `checkpoint` with today's keys.

    Releases 0.3.0 and 0.4.0 stored one "evidence" for all targets together, which becomes a single
    target. Release 0.3.0 named one table differently, and grouped no near-duplicates.
    """
    evidence = checkpoint.get("evidence")
    if evidence is None:
        return checkpoint
    target = {
        "name": "target",
        "images": checkpoint["images"],
        "found": evidence["found"],
        "confirming": evidence.get("confirming", evidence.get("enlarged")),
        "counts": evidence["counts"],
        "restyled": evidence.get("restyled"),
        "collapsed": checkpoint.get("collapsed", False),
        "familiar": checkpoint.get("familiar"),
        "looks": checkpoint.get("looks"),
    }
    labelled = None
    if "labelled" in checkpoint:
        num_images = checkpoint["labelled_images"]
        labelled = {
            "found": checkpoint["labelled"][0],
            "truth": checkpoint["labelled"][1],
            "domains": [1] * num_images,
            "looks": checkpoint.get("labelled_looks", list(range(num_images))),
            "cross_validated": False,
        }
    return checkpoint | {
        "targets": [target],
        "source_truth": evidence.get("source_truth"),
        "source_looks": checkpoint.get("source_looks"),
        "labelled_scores": labelled,
        "source_holdout_scores": None,
    }


def compute_legacy_checksum(paths: Iterable[str]) -> int:
    """Return the CRC-32 of each file's size and middle 4 KiB, by which 0.4.0 keyed its caches."""
    checksum = 0
    for path in dict.fromkeys(paths):
        size = os.path.getsize(path) if os.path.isfile(path) else 0
        if size:
            with open(path, "rb") as stream:
                stream.seek(max(size - 4096, 0) // 2)
                checksum = zlib.crc32(b"%d %b" % (size, stream.read(4096)), checksum)
    return checksum


def upgrade_summary(summary: dict[str, Any], has_adaptation_stage: bool) -> dict[str, Any]:
    """Return `summary` with the key "models", which 0.3.0 and train_net.py do not write.

    Args:
        summary: the content of summary.json.
        has_adaptation_stage: whether the run directory has the subdirectory "adaptation".
    """
    if "models" in summary:
        return summary
    stage = "adaptation/" if has_adaptation_stage else ""
    if summary.get("trials"):
        stage = f"trials/{summary['trials'][0]['trial']}/"
    models = {
        "before": {"config": "config.yaml", "weights": f"{stage}model_start.pth"},
        "after": {"config": "config.yaml", "weights": f"{stage}model_adapted.pth"},
    }
    return summary | {"models": models}


def upgrade_plan(plan: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a plan.json in the format `PLAN_VERSION`."""
    if plan["format_version"] == 1:
        plan = _upgrade_plan_from_version_1(plan)
    if plan["format_version"] == 2:
        plan = _upgrade_plan_from_version_2(plan)
    return plan


def _upgrade_plan_from_version_1(plan: dict[str, Any]) -> dict[str, Any]:
    """Version 1 keeps its solver, and has no survey, no folds and a fixed intensity range."""
    solver = _select_keys(plan["start"], "SOLVER.")
    solver.pop("SOLVER.AMP.ENABLED", None)
    return plan | {
        "format_version": 2,
        "chosen": solver | {"DA.WINDOW": []} | plan["chosen"],
        "adaptation": plan["adaptation"] | {"DA.SURVEY.IMAGES": 0},
        "survey": {},
        "label_steps": 0,
    }


def _upgrade_plan_from_version_2(plan: dict[str, Any]) -> dict[str, Any]:
    """Version 2 applied the user's overrides at run time, and named its labels in the config."""
    config = {key: x for key, x in plan["start"].items() if key not in REMOVED_CONFIG_KEYS}
    request = plan["request"]
    user_settings = {key: config[key] for key in request["list of overrides"] if key in config}
    recipe = _select_keys(config, "DA.METHODS", "DA.MEAN_TEACHER.")
    stage_defaults = _select_keys(config, "DA.METHODS", "SOLVER.IMS_PER_BATCH", "SOLVER.BASE_LR")

    def override_stage(settings: dict[str, Any]) -> dict[str, Any]:
        return {key: user_settings.get(key, value) for key, value in settings.items()}

    labelled = config.pop("DA.SELECTION.LABELLED", "")
    # The checkpoints of the stages store this setting, and a resume compares it.
    stage_defaults["DA.SELECTION.LABELLED"] = labelled
    adaptation = override_stage(stage_defaults | plan["adaptation"])
    source_stage = None
    if plan["source"]:
        source = _select_keys(adaptation, "DA.ACCUMULATE", *stage_defaults) | plan["source"]
        source["SOLVER.BASE_LR"] = 2.5 * adaptation["SOLVER.BASE_LR"]
        source = override_stage(source) | {"DA.METHODS": [], "DATASETS.TARGET": []}
        source_stage = {"directory": "source", "settings": source}

    targets = config["DATASETS.TARGET"]
    target_names = [PurePath(path).stem for path in targets]
    if len(set(target_names)) < len(targets):
        target_names = [f"target{index}" for index in range(1, len(targets) + 1)]
    chosen = {key: x for key, x in plan["chosen"].items() if key not in REMOVED_CONFIG_KEYS}
    return {
        "format_version": 3,
        "model_settings": recipe | chosen,
        "source_stage": source_stage,
        "adaptation_stage": {"directory": "adaptation", "settings": adaptation},
        "fold_steps": plan["label_steps"],
        "num_devices": plan.get("devices", 1),
        "estimated_seconds": plan["seconds"],
        "datasets": {
            "source": config["DATASETS.TRAIN"],
            "targets": dict(zip(target_names, targets, strict=True)),
            "labelled": {labelled: ""} if labelled else {},
        },
        "identity": {
            "budget": request["budget"],
            "trials": request["search"],
            "weights_digest": request["weights' content"],
            "overrides": request["list of overrides"],
            "method_inputs": _select_keys(request, "teacher"),
            "config": config,
            "datasets": {
                # A target's digest covered the paths of cached video frames, which have moved.
                name: {
                    "num_images": num_images,
                    "annotations_digest": "" if name in targets else digest,
                }
                for name, (num_images, digest, *_) in plan["sets"].items()
            },
        },
        "survey": plan.get("survey"),
    }


def _select_keys(values: dict[str, Any], *prefixes: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key.startswith(prefixes)}
