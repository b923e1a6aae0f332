"""The benchmark's shifts, models and recipes, as config overrides."""

from dataclasses import dataclass, field
from pathlib import Path

from runs import ROOT
from yaml import safe_load

from da_det.config import get_default_methods
from da_det.data.datasets import read_dataset
from da_det.planning.hyperparameters import get_adamw_settings

Overrides = dict[str, object]


@dataclass(frozen=True)
class Shift:
    """A source and its targets. A domain is a path in the data directory, without its split."""

    config: str
    num_classes: int
    source: str
    targets: tuple[str, ...]
    target_split: str = "train"  # the split to adapt on
    overrides: Overrides = field(default_factory=dict)

    def get_stored_model_path(self, data_directory: Path) -> Path:
        """Return the path at which `data_directory` may hold the initial model."""
        return (data_directory / self.source).with_name("source.pth")

    def get_test_sets(self, data_directory: Path) -> dict[str, str]:
        """Return the annotation file of each domain that has a test set in `data_directory`."""
        paths = {
            name: data_directory / f"{name}_test.json" for name in (self.source, *self.targets)
        }
        return {name: str(path) for name, path in paths.items() if path.exists()}

    def get_metric_key(self, data_directory: Path, domain: str, metric: str) -> str:
        """Return the key in metrics.json of the `metric`, "AP50" or "AP", of `domain`."""
        test_sets = self.get_test_sets(data_directory)
        prefix = f"{test_sets[domain]}/" if len(test_sets) > 1 else ""
        return f"{prefix}bbox/{metric}"

    def build_overrides(self, data_directory: Path) -> Overrides:
        """Return the overrides that name the shift's datasets in `data_directory`."""
        targets = [str(data_directory / f"{name}_{self.target_split}") for name in self.targets]
        return {
            "MODEL.ROI_HEADS.NUM_CLASSES": self.num_classes,
            "DATASETS.TRAIN": [str(data_directory / f"{self.source}_train.json")],
            "DATASETS.TARGET": targets,
            "DATASETS.TEST": list(self.get_test_sets(data_directory).values()),
            # These diagnostics change no weight.
            "DA.SELECTION.PERIOD": 0,
            "DA.DIVERGENCE.PERIOD": 0,
            **self.overrides,
        }


def format_overrides(overrides: Overrides) -> list[str]:
    """Return `overrides` as KEY VALUE arguments."""
    return [str(token) for pair in overrides.items() for token in pair]


def build_schedule(num_steps: int) -> Overrides:
    """Return the protocol's learning rate schedule for `num_steps`."""
    return {"SOLVER.MAX_ITER": num_steps, "SOLVER.STEPS": [round(0.7 * num_steps)]}


_STREET = ("yardstick.yaml", 3, "street/day")
_BLOOD = ("yardstick_blood.yaml", 2, "blood/pbc")
_FRUIT = ("yardstick_256.yaml", 1)
_THERMAL = ("yardstick_256.yaml", 3)
_VEHICLE_CLASS_MAP = {
    "DA.CLASS_MAP": [["car", "vehicle"], ["truck", "vehicle"], ["bus", "vehicle"], ["person", ""]]
}
_BUS_CLASS_MAP: Overrides = {"DA.CLASS_MAP": [["bus", "truck"]]}  # for models trained on COCO
SHIFTS = {
    "fog": Shift(*_STREET, ("street/fog",), overrides=_BUS_CLASS_MAP),
    "night": Shift(*_STREET, ("street/night",), overrides=_BUS_CLASS_MAP),
    "blood": Shift(*_BLOOD, ("blood/raabin",)),
    "farm": Shift(*_FRUIT, "farm/ground", ("farm/drone",)),
    "altitude": Shift(*_THERMAL, "altitude/low", ("altitude/high",)),
    "sim": Shift(
        "yardstick.yaml",
        1,
        "sim/carla",
        ("street/day",),
        overrides=build_schedule(400) | _VEHICLE_CLASS_MAP,
    ),
    "unripe": Shift(*_FRUIT, "farm/ground", ("unripe/green",)),
    # These two have little to gain, and test for harm. distractors.py writes the second.
    "tomato": Shift(*_FRUIT, "tomato/source", ("tomato/target",)),
    "distractor": Shift(*_FRUIT, "farm/ground", ("distractor/orchard",)),
    "farm_reversed": Shift(*_FRUIT, "farm/drone", ("farm/ground",)),
    "altitude_reversed": Shift(*_THERMAL, "altitude/high", ("altitude/low",)),
    "fog_and_night": Shift(*_STREET, ("street/fog", "street/night")),
    # No shift. The test split has the only source images that the initial model has not seen.
    "same_street": Shift(*_STREET, ("street/day",), "test"),
    "same_blood": Shift(*_BLOOD, ("blood/pbc",), "test"),
    "same_farm": Shift(*_FRUIT, "farm/ground", ("farm/ground",), "test"),
}
MAIN_SHIFTS = ["fog", "night", "blood", "farm", "altitude", "sim", "unripe", "tomato"]


@dataclass(frozen=True)
class Model:
    """A detector to benchmark. The default is that of each shift's config."""

    config: str = ""
    shared_key_prefixes: tuple[str, ...] = ()  # of the keys that the shift's config still sets
    overrides: Overrides = field(default_factory=dict)
    num_classes_key: str = "MODEL.ROI_HEADS.NUM_CLASSES"
    initial_weights: str = ""  # if empty, it is first trained on the source
    has_own_optimizer: bool = False  # which `adapt` keeps, in place of the default recipe's


_RETINANET: Overrides = {
    "MODEL.META_ARCHITECTURE": "RetinaNet",
    "MODEL.RETINANET.IN_FEATURES": ["p2", "p3", "p4", "p5"],
    "MODEL.RETINANET.NUM_CONVS": 2,
    "MODEL.RETINANET.SMOOTH_L1_LOSS_BETA": 0.0,
    "MODEL.ANCHOR_GENERATOR.SIZES": [[3 * x, 4 * x, 5 * x] for x in (4, 8, 16, 32)],
}
_DETR = "hf/facebook/detr-resnet-50"
_SCHEDULE_KEYS = ("SOLVER.MAX_ITER", "SOLVER.STEPS", "SOLVER.WARMUP_ITERS", "SOLVER.IMS_PER_BATCH")
DEFAULT_MODEL = "yardstick"
MODELS = {
    DEFAULT_MODEL: Model(),
    "retinanet": Model(overrides=_RETINANET, num_classes_key="MODEL.RETINANET.NUM_CLASSES"),
    "fcos": Model(str(ROOT / "benchmarks/fcos.py"), ("INPUT.", "SOLVER.", "DATALOADER.")),
    # For the street shifts, at their image size, which is a third of the model's.
    "detr": Model(
        _DETR,
        (*_SCHEDULE_KEYS, "DATALOADER."),
        {
            "INPUT.MIN_SIZE_TRAIN": [224],
            "INPUT.MIN_SIZE_TEST": 224,
            "DA.SURVEY.IMAGES": 24,
            "DA.CLASSES": ["car", "person", "truck"],
        },
        initial_weights=_DETR,
        has_own_optimizer=True,
    ),
}

INITIAL_MODEL = "start"
SOURCE_ONLY = "source_only"
ORACLE = "oracle"
_SUPERVISED: Overrides = {"DA.METHODS": [], "DATASETS.TARGET": [], "SOLVER.IMS_PER_BATCH": 2}
SOURCE_TRAINING: Overrides = _SUPERVISED | {
    "SEED": 0,
    "MODEL.WEIGHTS": "timm/resnet18.tv_in1k",
    "DATASETS.TEST": [],
    "SOLVER.BASE_LR": 0.005,
    "SOLVER.WARMUP_ITERS": 100,
    "SOLVER.MAX_ITER": 800,
    "SOLVER.STEPS": [700],
}
"""Trains an initial model that the data directory does not hold."""

ADAMW: Overrides = dict(get_adamw_settings())
_SOURCE_FREE: Overrides = {"DATASETS.TRAIN": [], "SOLVER.IMS_PER_BATCH": 2}


def _build_mean_teacher_overrides(**options: object) -> Overrides:
    return {f"DA.MEAN_TEACHER.{key}": value for key, value in options.items()}


def _build_aldi_overrides(learning_rate: float, threshold: float) -> Overrides:
    """Return this library's ALDI++ with the default's scale jitter, without a burn-in."""
    keys = safe_load((ROOT / "configs/foggy_cityscapes/r50_fpn_aldi.yaml").read_text())["DA"]
    short_run = {"BURN_IN": 0.0, "MEMORY": 0.2, "THRESHOLDS": [threshold, threshold]}
    return {
        "DA.METHODS": ["rescale", *keys["METHODS"]],
        "DA.REPEAT_RARE_CLASSES": keys["REPEAT_RARE_CLASSES"],
        "SOLVER.BASE_LR": learning_rate,
        **_build_mean_teacher_overrides(**keys["MEAN_TEACHER"] | short_run),
    }


def _build_outside_teacher_overrides(teacher: str) -> Overrides:
    methods = [*get_default_methods(), "outside_teacher"]
    return {"DA.METHODS": methods, "DA.OUTSIDE_TEACHER.MODEL": teacher}


def _build_unstable_overrides(threshold: float) -> Overrides:
    """Return self-training with a fast teacher, which ends overconfident or without detections."""
    return {"DA.SURVEY.IMAGES": 0} | _build_mean_teacher_overrides(
        MEMORY=0.01, SOURCE_FREE_MEMORY=0.01, THRESHOLDS=(threshold, threshold)
    )


RECIPES: dict[str, Overrides] = {
    # One step that changes nothing, followed by the evaluation.
    INITIAL_MODEL: _SUPERVISED | {"SOLVER.BASE_LR": 0.0, "SOLVER.MAX_ITER": 1, "SOLVER.STEPS": []},
    SOURCE_ONLY: _SUPERVISED,
    # What `adapt` does with the foundation teacher, and with `--teacher none`.
    "foundation": ADAMW | {"DA.METHODS": [*get_default_methods(), "foundation_teacher"]},
    "default": ADAMW,
    "default_sgd": {},
    "source_free": _SOURCE_FREE,
    "no_pseudo_labels": _build_mean_teacher_overrides(BURN_IN=1.0),
    # It only enlarges images, and so does harm where the target's objects are smaller.
    "unsurveyed": {
        "DA.METHODS": ["restyle", "mean_teacher"],
        "DA.SURVEY.IMAGES": 0,
        "DA.MEAN_TEACHER.SOURCE_ZOOM": 1.25,
    },
    "pooled": {"DA.POOL_DOMAINS": True},
    "low_threshold": _build_unstable_overrides(0.2) | {"DA.MEAN_TEACHER.WEIGHT": 2.0},
    "low_threshold_source_free": _SOURCE_FREE | _build_unstable_overrides(0.3),
    "high_threshold_source_free": _SOURCE_FREE | _build_unstable_overrides(0.95),
    "detr_teacher": _build_outside_teacher_overrides(_DETR),
    "detr_teacher_source_free": _build_outside_teacher_overrides(_DETR) | _SOURCE_FREE,
    "aldi": _build_aldi_overrides(0.002, 0.8),
    "aldi_fast": _build_aldi_overrides(0.005, 0.8),
    "aldi_low_threshold": _build_aldi_overrides(0.002, 0.5),
}


def build_recipe_overrides(
    recipe: str, shift: Shift, data_directory: Path, num_steps: int
) -> Overrides:
    """Return the overrides of a recipe.

    Args:
        recipe: a key of `RECIPES`, "oracle", methods joined by "+", or a teacher's COCO file.
            The suffix "@0.25" runs it for a quarter of `num_steps`.
        shift: the shift to run it on.
        data_directory: the benchmark data.
        num_steps: the length of the shift's schedule.
    """
    name, _, length_factor = recipe.partition("@")
    if name == ORACLE:
        paths = [data_directory / f"{target}_{shift.target_split}.json" for target in shift.targets]
        overrides = _SUPERVISED | {"DATASETS.TRAIN": [str(path) for path in paths]}
    elif name.endswith(".json"):
        overrides = _build_outside_teacher_overrides(name)
    else:
        overrides = dict(RECIPES.get(name, {"DA.METHODS": name.split("+")}))
    if name == "detr_teacher_source_free":  # the stored initial models have no class names
        source = read_dataset(str(data_directory / f"{shift.source}_train.json"), True)
        overrides["DA.CLASSES"] = list(source.classes)
    if length_factor:
        overrides |= build_schedule(round(float(length_factor) * num_steps))
    return overrides
