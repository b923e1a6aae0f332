"""`DefaultTrainer` with target images, adaptation methods, model selection and diagnostics."""

import logging
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from inspect import signature
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer, HookBase, TrainerBase, hooks
from detectron2.evaluation import verify_results
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng
from detectron2.utils.events import EventWriter
from detectron2.utils.logger import setup_logger
from torch import nn

from da_det.config import flatten_config, is_source_free
from da_det.data.batches.inference_loader import build_test_loader
from da_det.data.batches.loader import DomainLoader
from da_det.data.batches.mapper import Mapper
from da_det.data.domain_data import DomainData
from da_det.data.reading.records import Dataset
from da_det.detectors import (
    Detector,
    build_mapper,
    get_detector,
    get_detector_class,
    resolve_speedups,
)
from da_det.detectors.optimized.speedups import has_exact_roi_pooling
from da_det.domain_shift.description import describe_survey
from da_det.domain_shift.types import Survey
from da_det.engine.data_parallel import wrap_in_ddp
from da_det.engine.jobs import MethodJobs
from da_det.engine.loaders import ConfigLoader, build_domain_train_loader
from da_det.engine.measurement import build_measurement_hooks, run_evaluation
from da_det.engine.optimizer import FusedAdamW, FusedSGD
from da_det.engine.output_directory import (
    check_initial_weights_not_overwritten,
    check_resume_config,
    lock_output_directory,
    truncate_metrics,
    write_run_config,
)
from da_det.engine.preparation import prepare_loader, survey_domains
from da_det.engine.run_inputs import load_run_inputs, load_test_sets, resolve_seed
from da_det.engine.signals import handle_stop_signals
from da_det.engine.step import (
    STEP_MEMORY_ADVICE,
    TEST_MEMORY_ADVICE,
    TrainingStep,
    get_amp_dtype,
    translate_out_of_memory,
)
from da_det.engine.writers import HistoryLimitHook, MethodPrinter, ScoreWriter
from da_det.errors import SetupError, TrainingDivergedError, TrainingInterrupted
from da_det.evaluation.evaluator import ProtocolEvaluator
from da_det.evaluation.score_calibration import fit_score_calibration
from da_det.evaluation.tiled_inference import TileAwareMapper
from da_det.models.adaptation import get_adaptation
from da_det.models.adaptive_model import use_evaluation_weights
from da_det.models.builder import build_model, tune_allocator
from da_det.models.checkpoint import Checkpointer, find_last_checkpoint
from da_det.utils.keywords import call_with_supported_keywords
from da_det.utils.paths import PathLike
from da_det.utils.seeding import derive_seed

logger = logging.getLogger(f"detectron2.{__name__}")


class DomainAdaptiveTrainer(DefaultTrainer):
    """Use and subclass it as you would `DefaultTrainer`.

    It validates the data and the weights before the first step. `train` raises
    `TrainingDivergedError` if a loss is not finite, and `TrainingInterrupted` once it has saved a
    checkpoint after SIGTERM or SIGINT.

    An override of a class method may omit the keyword-only parameters, which pass records that
    have been read already.

    Attributes:
        data: the run's records.
        adaptive: the model, without a DistributedDataParallel wrapper.
        detector: the model behind the `Detector` interface.
    """

    iter: int

    def __init__(
        self,
        cfg: CfgNode,
        *,
        data: DomainData | None = None,
        survey: Survey | None = None,
        writers: Sequence[EventWriter] = (),
        cache_directory: PathLike | None = None,
        write_verdict: bool = True,
    ) -> None:
        """
        Args:
            cfg: the run's config.
            data: the run's records. By default, they are read from the datasets that `cfg` names.
            survey: the domain-shift estimate of this model and data. By default, it is computed.
            writers: additional writers. The main process calls them, and closes them at the end.
            cache_directory: the directory of the files of methods' jobs. By default, `OUTPUT_DIR`.
            write_verdict: as for `SNDHook`.
        """
        # DefaultTrainer.__init__ is skipped: it hard-codes the checkpointer's class, and assumes
        # that several processes imply GPUs.
        TrainerBase.__init__(self)
        if not logging.getLogger("detectron2").isEnabledFor(logging.INFO):
            setup_logger()
        if data is not None and "data" not in signature(self.build_train_loader).parameters:
            raise SetupError(
                f"{type(self).__name__}.build_train_loader would ignore `data`. Give it a keyword "
                "parameter `data`, and pass that to da_det.build_domain_train_loader."
            )
        self._user_cfg = cfg
        cfg = resolve_seed(self.auto_scale_workers(cfg, comm.get_world_size()))
        self._seed = cfg.SEED + comm.get_rank()
        seed_all_rng(self._seed)
        cfg, self.data = load_run_inputs(cfg, data)
        self.cfg = cfg
        self.survey = survey
        self._jobs = MethodJobs(cfg, self.data, cache_directory or cfg.OUTPUT_DIR)
        self._extra_writers = list(writers)
        self._measurement_hooks = build_measurement_hooks(
            cfg, self.data, self.build_test_mapper(cfg), write_verdict
        )
        self._signal_handlers = ExitStack()
        self._received_signals: list[int] = []
        self._last_eval_results: dict[str, Any] = {}

        tune_allocator(cfg)
        self.adaptive: Any = self.build_model(cfg)
        if get_adaptation(self.adaptive) is None:
            raise SetupError(
                f"build_model returned a {type(self.adaptive).__name__}, which cannot adapt. Call "
                "super().build_model, or set MODEL.META_ARCHITECTURE to DomainAdaptiveRCNN."
            )
        self.detector = get_detector(self.adaptive)
        self._trainer = self._build_step()
        self.scheduler = self.build_lr_scheduler(cfg, self.optimizer)
        self.checkpointer = Checkpointer(
            self.adaptive,
            cfg.OUTPUT_DIR,
            classes=cfg.DA.CLASSES,
            new_class_layers=cfg.DA.NEW_CLASS_LAYERS,
            trainer=weakref.proxy(self),
        )
        self.start_iter = 0
        self.max_iter = cfg.SOLVER.MAX_ITER
        self.register_hooks(self.build_hooks())

    def _build_step(self) -> TrainingStep:
        cfg = self.cfg
        optimizer = self.build_optimizer(cfg, self.adaptive)
        loader = call_with_supported_keywords(self.build_train_loader, cfg, data=self.data)
        if isinstance(loader, ConfigLoader):
            loader.runs_jobs_on_start = False  # `before_train` runs them
        amp_dtype = None
        if cfg.SOLVER.AMP.ENABLED:
            amp_dtype = get_amp_dtype(self.detector.device, has_exact_roi_pooling(self.adaptive))
        # Target images train no masks or keypoints, and an unknown model may have unused weights.
        has_unused_parameters = bool(
            is_source_free(cfg) or self.data.labelled_training or cfg.DA.DETECTOR
        )
        return TrainingStep(
            wrap_in_ddp(self.adaptive, has_unused_parameters),
            loader,
            optimizer,
            accumulation_steps=cfg.DA.ACCUMULATE,
            amp_dtype=amp_dtype,
        )

    @classmethod
    def build_model(cls, cfg: CfgNode) -> nn.Module:
        return build_model(cfg)

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
        if cfg.DA.OPTIMIZER == "adamw":
            return FusedAdamW(cfg, model)
        if cfg.DA.OPTIMIZER:
            raise SetupError(f'DA.OPTIMIZER must be "adamw" or ""; got {cfg.DA.OPTIMIZER!r}.')
        optimizer = get_detector_class(cfg).optimizer(cfg, model)
        if optimizer is not None:
            return optimizer
        device = cfg.MODEL.DEVICE
        use_fused_kernel = device == "cpu" or resolve_speedups(cfg.DA.SPEEDUPS, device)
        return FusedSGD(cfg, model, use_fused_kernel)

    @classmethod
    def build_train_loader(cls, cfg: CfgNode, *, data: DomainData | None = None) -> DomainLoader:
        return build_domain_train_loader(cfg, data=data)

    @classmethod
    def build_test_mapper(cls, cfg: CfgNode) -> Mapper:
        """Return the mapper of `cfg` for evaluation, model selection and the H-divergence."""
        return build_mapper(cfg)

    @classmethod
    def build_test_loader(
        cls, cfg: CfgNode, dataset_name: str, *, dataset: Dataset | None = None
    ) -> Any:
        if dataset is None:
            dataset = load_test_sets(cfg, [dataset_name])[dataset_name]
        mapper = TileAwareMapper(cls.build_test_mapper(cfg))
        return build_test_loader(
            dataset.records, mapper, cfg.DATALOADER.NUM_WORKERS, cfg.MODEL.DEVICE
        )

    @classmethod
    def build_evaluator(
        cls, cfg: CfgNode, dataset_name: str, *, dataset: Dataset | None = None
    ) -> ProtocolEvaluator:
        if dataset is None:
            dataset = load_test_sets(cfg, [dataset_name])[dataset_name]
        return ProtocolEvaluator(dataset, cfg.DA.PROTOCOLS)

    @classmethod
    def test(
        cls,
        cfg: CfgNode,
        model: nn.Module,
        evaluators: Any = None,
        *,
        test_sets: Mapping[str, Dataset] | None = None,
    ) -> dict[str, Any]:
        """Call `test_detector` with the evaluation weights of `model`."""
        with use_evaluation_weights(model) as module:
            return cls.test_detector(cfg, get_detector(module), evaluators, test_sets=test_sets)

    @classmethod
    def test_detector(
        cls,
        cfg: CfgNode,
        detector: Detector,
        evaluators: Any = None,
        *,
        test_sets: Mapping[str, Dataset] | None = None,
    ) -> dict[str, Any]:
        """Evaluate on `DATASETS.TEST`, and return the results as `DefaultTrainer.test` does.

        Args:
            cfg: the model's config.
            detector: the model, in evaluation mode.
            evaluators: one evaluator for each dataset. By default, those of `build_evaluator`.
            test_sets: datasets that have been read already, by name.
        """
        return run_evaluation(cls, cfg, detector, evaluators, test_sets)

    def build_hooks(self) -> list[HookBase | None]:
        new_hooks: list[HookBase | None] = []
        for hook in super().build_hooks():
            if isinstance(hook, hooks.EvalHook):
                # Detectron2's callback holds the trainer, which would be a reference cycle.
                trainer_proxy: Any = weakref.proxy(self)
                evaluate = partial(DomainAdaptiveTrainer._evaluate_model, trainer_proxy)
                new_hooks += [HistoryLimitHook(), *self._measurement_hooks]
                new_hooks.append(hooks.EvalHook(self.cfg.TEST.EVAL_PERIOD, evaluate))
            elif isinstance(hook, hooks.PeriodicWriter):
                writers = [*hook._writers, *self._extra_writers]
                new_hooks.append(ScoreWriter(writers, self.cfg.SOLVER.CHECKPOINT_PERIOD))
            else:
                new_hooks.append(hook)
        # The checkpointer runs last, since a resume repeats no hook of the step that it saved.
        return sorted(new_hooks, key=lambda hook: isinstance(hook, hooks.PeriodicCheckpointer))

    def build_writers(self) -> list[EventWriter]:
        return [*super().build_writers(), MethodPrinter()]

    def resume_or_load(self, resume: bool = True) -> None:
        super().resume_or_load(resume)
        if is_source_free(self.cfg):
            self.checkpointer.check_fully_loaded()
        if len(set(comm.all_gather(self.start_iter))) > 1:
            raise SetupError(
                f"The machines see different checkpoints in {self.cfg.OUTPUT_DIR}. Put it on a "
                "shared disk, or copy it from the first machine to the others."
            )
        if self.start_iter > self.max_iter:
            raise SetupError(
                f"The run in {self.cfg.OUTPUT_DIR} has taken {self.start_iter} steps, but "
                f"SOLVER.MAX_ITER is {self.max_iter}. It cannot be less."
            )

    def train(self) -> Any:
        output_directory = self.cfg.OUTPUT_DIR
        with lock_output_directory(output_directory, resume=self.start_iter > 0):
            if self.start_iter == 0:
                check_initial_weights_not_overwritten(self.cfg)
            if comm.is_main_process():
                write_run_config(self._user_cfg)
                truncate_metrics(output_directory, self.start_iter)
            with self._signal_handlers as handlers:
                handlers.enter_context(handle_stop_signals(self._received_signals.append))
                has_final = find_last_checkpoint(output_directory).endswith("model_final.pth")
                if self.start_iter == self.max_iter and not has_final:  # killed before writing it
                    self.checkpointer.save("model_final", iteration=self.iter)
                TrainerBase.train(self, self.start_iter, self.max_iter)
        if self.cfg.TEST.EXPECTED_RESULTS and comm.is_main_process():
            verify_results(self.cfg, self._last_eval_results)
            return self._last_eval_results
        return None

    def before_train(self) -> None:
        if isinstance(self.data_loader, DomainLoader):
            self.data_loader.start_step = self.start_iter
        is_new_run = self.start_iter == 0
        survey = self._calibrate_and_survey() if is_new_run else self.adaptive.survey
        prepare_loader(self.adaptive, self.data_loader, survey, self.max_iter, self._jobs)
        if is_new_run:
            self.adaptive.prepare(survey)
        super().before_train()

    def _calibrate_and_survey(self) -> Survey:
        with translate_out_of_memory(TEST_MEMORY_ADVICE):
            fit_score_calibration(self.detector, self.data.source_holdout)
        if self.survey is not None:
            return self.survey
        survey = survey_domains(self.adaptive, self.data_loader, self.cfg.DA.SURVEY.IMAGES)
        target_names = [target.name for target in self.data.targets]
        for label, line in describe_survey(survey, self.detector.classes, target_names).items():
            logger.info("%s: %s", label, line)
        return survey

    def run_step(self) -> None:
        # Seeding each step makes its sampling independent of resumes and evaluations.
        seed_all_rng(derive_seed(self._seed, self.iter))
        self._trainer.iter = self.iter
        try:
            with translate_out_of_memory(STEP_MEMORY_ADVICE):
                self._trainer.run_step()
        except TrainingDivergedError as error:
            state = self.adaptive.state_dict()
            are_weights_finite = all(value.isfinite().all() for value in state.values())
            if not (self.iter > 0 and are_weights_finite and comm.is_main_process()):
                raise
            # Not a checkpoint to resume from, since finite weights may still be far too large.
            self.checkpointer.save_weights("model_before_divergence", iteration=self.iter - 1)
            raise TrainingDivergedError(
                f"{error} The weights before that step are in "
                f"{self.checkpointer.save_dir}/model_before_divergence.pth."
            ) from error
        self.adaptive.after_step()

    def after_step(self) -> None:
        with translate_out_of_memory(TEST_MEMORY_ADVICE):
            super().after_step()
        signals = max(comm.all_gather(self._received_signals))
        if signals:
            if self.iter + 1 < self.max_iter:
                self.checkpointer.save(f"model_{self.iter:07d}", iteration=self.iter)
            comm.synchronize()  # a launcher terminates all processes once one has exited
            logger.warning("Stopped after iteration %d, and saved for a resume.", self.iter)
            raise TrainingInterrupted(128 + signals[0])

    def after_train(self) -> None:
        self._signal_handlers.close()  # there is nothing left to save
        self.stop_loading()
        # Detectron2 increments `iter` past the end if no step was left, and evaluates a run whose
        # last step failed.
        self.iter = min(self.iter, self.max_iter)
        self.storage.iter = self.iter
        for hook in self._hooks:
            if self.iter == self.max_iter or not isinstance(hook, hooks.EvalHook):
                hook.after_train()

    def stop_loading(self) -> None:
        """Terminate the loader's worker processes, which would otherwise outlive the run."""
        if isinstance(self.data_loader, DomainLoader):
            self._trainer._data_loader_iter.close()

    def _evaluate_model(self) -> dict[str, Any]:
        self._last_eval_results = call_with_supported_keywords(
            self.test, self.cfg, self.model, test_sets=self.data.test_sets
        )
        return self._last_eval_results

    def state_dict(self) -> dict[str, Any]:
        """Add the run's config, and the optimiser's state, which Detectron2 0.6 omits."""
        return super().state_dict() | {
            "_trainer": self._trainer.state_dict(),
            "settings": flatten_config(self.cfg),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_resume_config(self.cfg, state_dict.get("settings", {}))
        super().load_state_dict(state_dict)
        self._trainer.load_state_dict(state_dict["_trainer"])
