"""Domain-adaptive object detection. Importing it registers its parts with Detectron2."""

try:
    import torch
    from detectron2.utils.file_io import PathManager
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"da_det needs Detectron2 and PyTorch, which pip does not bring along ({error}). Run\n"
        "    conda install -c conda-forge detectron2\n"
        "or, with PyTorch, torchvision and a compiler installed,\n"
        "    pip install --no-build-isolation git+https://github.com/facebookresearch/detectron2",
        name=error.name,
    ) from error

# Before 2.6, `torch.load(weights_only=True)` could run a file's code, and the launcher could not
# give processes time to save.
if torch.__version__ < "2.6.0.dev0":
    raise ImportError(f"da_det needs PyTorch 2.6 or newer, but this is {torch.__version__}.")

from da_det.commands.adapt import adapt
from da_det.commands.check import check
from da_det.commands.compare import compare
from da_det.commands.demo import demo
from da_det.commands.evaluate import evaluate
from da_det.commands.export import export
from da_det.commands.predict import predict
from da_det.commands.suggest import suggest
from da_det.commands.survey import survey
from da_det.commands.sweep import sweep
from da_det.config import add_da_config
from da_det.data.batches.mapper import DomainMapper
from da_det.detectors import DETECTORS, Detector
from da_det.engine.hooks import MethodHook
from da_det.engine.loaders import build_domain_train_loader, domain_train_loader
from da_det.engine.preparation import take_survey
from da_det.engine.snd_hook import SNDHook
from da_det.engine.trainer import DomainAdaptiveTrainer
from da_det.errors import Diverged, SetupError, TrainingDivergedError
from da_det.layers.reversal import GradientReversal, WeightedGradientReversal
from da_det.methods import METHODS, Job, JobCache, JobContext, JobResult, Method
from da_det.models.adaptive_model import make_method_factory, use_evaluation_weights
from da_det.models.checkpoint import Checkpointer
from da_det.models.meta_arch import DomainAdaptiveRCNN
from da_det.models.predictor import Predictor
from da_det.selection.validators import VALIDATORS
from da_det.selection.validators.snd import soft_neighborhood_density
from da_det.structures import PseudoLabels

# Short aliases, which LazyConfigs and training loops use.
evaluating = use_evaluation_weights
method = make_method_factory

__all__ = [
    "DETECTORS",
    "METHODS",
    "VALIDATORS",
    "Checkpointer",
    "Detector",
    "Diverged",
    "DomainAdaptiveRCNN",
    "DomainAdaptiveTrainer",
    "DomainMapper",
    "GradientReversal",
    "Job",
    "JobCache",
    "JobContext",
    "JobResult",
    "Method",
    "MethodHook",
    "Predictor",
    "PseudoLabels",
    "SNDHook",
    "SetupError",
    "TrainingDivergedError",
    "WeightedGradientReversal",
    "adapt",
    "add_da_config",
    "build_domain_train_loader",
    "check",
    "compare",
    "demo",
    "domain_train_loader",
    "evaluate",
    "evaluating",
    "export",
    "make_method_factory",
    "method",
    "predict",
    "soft_neighborhood_density",
    "suggest",
    "survey",
    "sweep",
    "take_survey",
    "use_evaluation_weights",
]

PathManager.set_logging(False)  # iopath's telemetry does nothing but print a traceback
