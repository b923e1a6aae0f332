"""Writing a trained model as the files that its own library loads."""

from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from da_det.config import override_config
from da_det.data.datasets import get_intensity_range
from da_det.detectors import Detector, get_detector_class
from da_det.engine.jobs import get_local_path_keys
from da_det.errors import SetupError
from da_det.models.adaptive_model import get_inference_methods
from da_det.models.checkpoint import read_checkpoint, save_weights
from da_det.models.class_names import get_display_class_names
from da_det.models.meta_arch import DomainAdaptiveRCNN
from da_det.models.model_spec import ModelSpec
from da_det.models.plugins import get_registered_components
from da_det.utils.files import stage_files, write_file
from da_det.utils.terminal import describe_preprocessing

_WEIGHTS_NAME = "model.pth"
_CONFIG_NAME = "config.yaml"
_CLASSES_NAME = "classes.txt"

# Keys that may hold local paths, each with the value that replaces it in an exported config.
_LOCAL_PATH_KEYS: dict[str, Any] = {
    "OUTPUT_DIR": "./output",
    "DATASETS.TARGET": [],
    "DA.SELECTION.SOURCE": "",
    "DA.SELECTION.LABELLED": "",
    "DA.LABELLED.SET": "",
}


def get_model_file_names(cfg: CfgNode) -> tuple[str, ...]:
    """Return the names of the files that `write_model` writes for `cfg`, the weights first."""
    weights_names = get_weights_file_names(cfg, _WEIGHTS_NAME)
    return *weights_names, _CONFIG_NAME, _CLASSES_NAME, *get_detector_class(cfg).saved_files


def get_weights_file_names(cfg: CfgNode, name: str) -> tuple[str, ...]:
    """Return the files that `write_weights` writes for the .pth `name`, the one to deploy first."""
    suffix = get_detector_class(cfg).checkpoint_suffix
    return (str(Path(name).with_suffix(suffix)), name) if suffix else (name,)


def write_weights(spec: ModelSpec, detector: Detector, path: Path) -> None:
    """Write the weights of `detector` to `path`, with the checkpoint metadata of `spec`.

    If the detector's library has its own checkpoint format, write such a file beside `path`.
    """
    save_weights(detector, path, **spec.get_checkpoint_metadata())
    if detector.checkpoint_suffix:
        content = detector.serialize_library_checkpoint(read_checkpoint(str(path)))
        write_file(path.with_suffix(detector.checkpoint_suffix), content)


def write_model(
    spec: ModelSpec, detector: Detector, directory: Path, portable: bool = False
) -> str:
    """Write the files of `get_model_file_names`, and return what they need beyond Detectron2.

    The config names the weights by their bare file name, so that a copy of the directory never
    loads the weights of the original.

    Args:
        spec: the model.
        detector: the same model, loaded.
        directory: the output directory.
        portable: also name `DA.DEFINITION` by its bare file name.
    """
    write_weights(spec, detector, directory / _WEIGHTS_NAME)
    settings = {"MODEL.WEIGHTS": _WEIGHTS_NAME} | _write_library_files(detector, directory)
    cfg = override_config(spec.config, spec.deployment_settings | settings)
    if portable and Path(cfg.DA.DEFINITION).is_absolute():
        cfg = override_config(cfg, {"DA.DEFINITION": Path(cfg.DA.DEFINITION).name})
    write_file(directory / _CONFIG_NAME, _build_deployment_config(cfg).dump())
    class_names = get_display_class_names(spec.config)
    write_file(directory / _CLASSES_NAME, "".join(f"{name}\n" for name in class_names))
    return _describe_requirements(spec)


def describe_da_det_dependency(cfg: CfgNode) -> str:
    """Return why unmodified Detectron2 cannot run the model of `cfg`, or "" if it can."""
    component_names = list(get_inference_methods(cfg))
    for name, component in get_registered_components(cfg).items():
        ancestors = getattr(component, "__mro__", [component])
        is_from_da_det = any(ancestor.__module__.startswith("da_det.") for ancestor in ancestors)
        if is_from_da_det and component is not DomainAdaptiveRCNN:
            component_names.append(name)
    if not component_names:
        return ""
    return (
        f"This model needs da_det at inference, for {' and '.join(component_names)}. Run it with "
        "`da-det predict`, or call `da_det.add_da_config(cfg)` in your script."
    )


def _write_library_files(detector: Detector, directory: Path) -> dict[str, Any]:
    """Write the files of the detector's own library, and return the config keys for them."""
    with stage_files(directory) as staging_directory:
        try:
            return detector.save(staging_directory)
        except Exception as error:  # Each library has its own exception for a full disk.
            raise SetupError(
                f"Cannot write {', '.join(detector.saved_files)} to {directory}: {error}"
            ) from error


def _build_deployment_config(cfg: CfgNode) -> CfgNode:
    """Return a copy of `cfg` without local paths, and without da_det's keys if it can.

    A model that needs da_det keeps those keys, so that unmodified Detectron2 rejects its config
    instead of running only a part of the model.
    """
    method_names = get_inference_methods(cfg)
    cfg = override_config(cfg, _LOCAL_PATH_KEYS | dict.fromkeys(get_local_path_keys(), ""))
    cfg.defrost()
    if cfg.MODEL.META_ARCHITECTURE in ("GeneralizedRCNN", "DomainAdaptiveRCNN"):
        cfg.MODEL.META_ARCHITECTURE = "DomainAdaptiveRCNN" if method_names else "GeneralizedRCNN"
    if cfg.DA.DETECTOR or describe_da_det_dependency(cfg):
        cfg.DA.METHODS = method_names
        cfg.DA.NEW_CLASS_LAYERS = False
    else:
        del cfg["DA"]
        del cfg.DATASETS["TARGET"]
    return cfg


def _describe_requirements(spec: ModelSpec) -> str:
    cfg = spec.config
    sentences = [get_detector_class(cfg).usage, describe_da_det_dependency(cfg)]
    for description in describe_preprocessing(get_intensity_range(cfg), cfg.DA.TILE).values():
        sentences.append(f"Outside da_det, ensure that {description}.")
    if spec.score_thresholds:
        sentences.append(
            f'Outside da_det, apply the per-class "score_thresholds" that {_WEIGHTS_NAME} stores.'
        )
    for name, component in get_registered_components(cfg).items():
        if not component.__module__.startswith(("da_det.", "detectron2.modeling.")):
            sentences.append(f"Import {component.__module__} first, which registers {name}.")
    return " ".join(filter(None, sentences))
