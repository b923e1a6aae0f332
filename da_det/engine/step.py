"""One optimiser step, on any device and at any precision."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from detectron2.engine import SimpleTrainer
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

from da_det.errors import OutOfMemoryError, SetupError, TrainingDivergedError
from da_det.structures import LOSS_SCALE_KEY, Batch, is_target
from da_det.utils.device import defer_scalar_logging, put_scalars

STEP_MEMORY_ADVICE = (
    "Raise DA.ACCUMULATE, which keeps the batch size, or lower SOLVER.IMS_PER_BATCH or "
    "INPUT.MIN_SIZE_TRAIN."
)
SURVEY_MEMORY_ADVICE = "Lower INPUT.MIN_SIZE_TRAIN, or set DA.SURVEY.IMAGES 0."
TEST_MEMORY_ADVICE = "Lower INPUT.MIN_SIZE_TEST and INPUT.MAX_SIZE_TEST."

_ALLOCATION_ERROR_MESSAGES = ("out of memory", "DefaultCPUAllocator", "bad_alloc", "ALLOC_FAILED")


def get_amp_dtype(device: torch.device, has_exact_boxes: bool = True) -> torch.dtype | None:
    """Return the autocast dtype that `SOLVER.AMP.ENABLED` stands for, or None off a GPU.

    Args:
        device: the model's device. GPUs before Ampere only emulate bfloat16.
        has_exact_boxes: False if RoI pooling casts boxes to this dtype. bfloat16 would move them
            by several pixels, so float16 is used, as in Detectron2.
    """
    if device.type != "cuda":
        return None
    has_native_bfloat16 = torch.cuda.get_device_capability(device)[0] >= 8
    return torch.bfloat16 if has_native_bfloat16 and has_exact_boxes else torch.float16


@contextmanager
def translate_out_of_memory(suggestion: str) -> Iterator[None]:
    """Convert an allocation failure to an `OutOfMemoryError` whose message has `suggestion`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        has_known_type = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if has_known_type or any(text in str(error) for text in _ALLOCATION_ERROR_MESSAGES):
            raise OutOfMemoryError(f"Out of memory. {suggestion} ({error})") from error
        raise


def check_accumulation_steps(accumulation_steps: int, num_source: int, num_target: int) -> None:
    """Raise `SetupError` unless a batch splits into equal micro-batches.

    Args:
        accumulation_steps: as `DA.ACCUMULATE`.
        num_source: the number of source images in each process's batch.
        num_target: the number of target images in it.
    """
    if accumulation_steps < 1 or num_source % accumulation_steps or num_target % accumulation_steps:
        raise SetupError(
            f"DA.ACCUMULATE is {accumulation_steps}, but must divide the {num_source} source and "
            f"{num_target} target images of each process's batch."
        )


def split_into_micro_batches(batch: Batch, accumulation_steps: int) -> list[Batch]:
    """Split a batch into parts whose mean gradient is that of the whole.

    Each part has the same number of source and of target images. A detection loss is a mean over
    the labelled or the unlabelled images of its part, so where their number differs between parts,
    the records get a `LOSS_SCALE_KEY`.

    Args:
        batch: source records, then labelled target records, then unlabelled ones.
        accumulation_steps: the number of parts.
    """
    if accumulation_steps == 1:
        return [batch]
    source = [record for record in batch if not is_target(record)]
    target = [record for record in batch if is_target(record)]
    check_accumulation_steps(accumulation_steps, len(source), len(target))
    source_size = len(source) // accumulation_steps
    target_size = len(target) // accumulation_steps
    has_labelled_target = any("instances" in record for record in target)

    micro_batches = []
    for index in range(accumulation_steps):
        micro_batch = source[index * source_size : (index + 1) * source_size]
        if has_labelled_target:
            micro_batch += target[index::accumulation_steps]
            micro_batch = _attach_loss_scales(micro_batch, batch)
        else:
            micro_batch += target[index * target_size : (index + 1) * target_size]
        micro_batches.append(micro_batch)
    return micro_batches


def _attach_loss_scales(micro_batch: Batch, batch: Batch) -> Batch:
    def compute_fraction(records: Batch, is_labelled: bool) -> float:
        return sum(("instances" in record) == is_labelled for record in records) / len(records)

    scaled = []
    for record in micro_batch:
        is_labelled = "instances" in record
        scale = compute_fraction(micro_batch, is_labelled) / compute_fraction(batch, is_labelled)
        scaled.append(record | {LOSS_SCALE_KEY: scale})
    return scaled


class TrainingStep(SimpleTrainer):
    """A `SimpleTrainer` with mixed precision, gradient accumulation and divergence checks.

    The losses and the model's statistics are copied to the host once, after the last backward pass.
    """

    def __init__(
        self,
        model: nn.Module,
        data_loader: Iterable[Batch],
        optimizer: torch.optim.Optimizer,
        *,
        accumulation_steps: int = 1,
        amp_dtype: torch.dtype | None = None,
    ) -> None:
        """
        Args:
            model: returns a dict of scalar losses for a batch.
            data_loader: an infinite stream of batches.
            optimizer: the model's optimiser.
            accumulation_steps: the number of micro-batches, whose gradients are averaged.
            amp_dtype: the autocast dtype, or None. With float16, the loss is scaled.
        """
        super().__init__(model, data_loader, optimizer)
        self.accumulation_steps = accumulation_steps
        self.amp_dtype = amp_dtype
        self.device = next(model.parameters()).device
        self.grad_scaler = torch.GradScaler(self.device.type, enabled=amp_dtype == torch.float16)

    def run_step(self) -> None:
        assert self.model.training, "The model was left in evaluation mode."
        start_time = time.perf_counter()
        batch = next(self._data_loader_iter)
        data_time = time.perf_counter() - start_time

        self.optimizer.zero_grad()
        with defer_scalar_logging() as scalars:
            losses = self._accumulate_gradients(batch)
        self.grad_scaler.unscale_(self.optimizer)
        tensors = [self._sum_gradient_norms(), *scalars.values(), *losses.values()]
        gradient_norm, *values = torch.stack([value.to(self.device) for value in tensors]).tolist()
        put_scalars(dict(zip(scalars, values[: len(scalars)], strict=True)))
        loss_values = dict(zip(losses, values[len(scalars) :], strict=True))
        mean_losses = self._log_losses(loss_values, data_time)

        if math.isfinite(gradient_norm):
            self.optimizer.step()
        elif self.grad_scaler.get_scale() <= 1:  # otherwise the scaler retries with a lower scale
            name = max(mean_losses, key=lambda name: abs(mean_losses[name]))
            raise self._build_divergence_error(
                f"the gradient is not finite, and the largest loss is {name} "
                f"({mean_losses[name]:.3g})"
            )
        self.grad_scaler.update()

    def _accumulate_gradients(self, batch: Batch) -> dict[str, Tensor]:
        """Run forward and backward on each micro-batch, and return this process's mean losses."""
        num_parts = self.accumulation_steps
        mean_losses: dict[str, Tensor] = {}
        for index, micro_batch in enumerate(split_into_micro_batches(batch, num_parts)):
            # DDP reduces the gradients only in the last backward pass.
            skips_sync = index < num_parts - 1 and hasattr(self.model, "no_sync")
            with self.model.no_sync() if skips_sync else nullcontext():
                losses = self.compute_losses(micro_batch)
                total_loss = torch.stack([loss.to(self.device) for loss in losses.values()]).sum()
                self.grad_scaler.scale(total_loss / num_parts).backward()
            for name, loss in losses.items():
                term = loss.detach() if num_parts == 1 else loss.detach() / num_parts
                mean_losses[name] = mean_losses[name] + term if name in mean_losses else term
        return mean_losses

    def compute_losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the model's float32 scalar losses for the micro-batch `batch`."""
        autocast: AbstractContextManager[Any] = nullcontext()
        if self.amp_dtype is not None:
            autocast = torch.autocast(self.device.type, self.amp_dtype)
        try:
            with autocast:
                return {name: loss.float().view(()) for name, loss in self.model(batch).items()}
        except (FloatingPointError, AssertionError) as error:  # Detectron2 checks its boxes
            if "NaN" not in str(error):
                raise
            message = "the boxes behind loss_rpn_loc or loss_box_reg are not finite"
            raise self._build_divergence_error(message) from error

    def _sum_gradient_norms(self) -> Tensor:
        gradients = [
            parameter.grad
            for group in self.optimizer.param_groups
            for parameter in group["params"]
            if parameter.grad is not None
        ]
        return torch.stack(torch._foreach_norm(gradients)).sum()

    def _log_losses(self, losses: dict[str, float], data_time: float) -> dict[str, float]:
        """Log and return the means over all processes. If one has diverged, all raise."""
        gathered = comm.all_gather((losses, data_time))
        means: dict[str, float] = defaultdict(float)
        for rank_losses, _ in gathered:
            for name, value in rank_losses.items():
                means[name] += value / len(gathered)
        non_finite = [name for name, value in means.items() if not math.isfinite(value)]
        if non_finite:
            message = ", ".join(f"{name} is {means[name]}" for name in non_finite)
            raise self._build_divergence_error(message)
        max_data_time = max(seconds for _, seconds in gathered)
        storage = get_event_storage()
        storage.put_scalars(data_time=max_data_time, total_loss=sum(means.values()), **means)
        return means

    def _build_divergence_error(self, cause: str) -> TrainingDivergedError:
        message = (
            f"Training diverged at iteration {self.iter}: {cause}. Lower SOLVER.BASE_LR, raise "
            "SOLVER.WARMUP_ITERS or enable SOLVER.CLIP_GRADIENTS. For a method's loss, also lower "
            "its LAMBDA or WEIGHT."
        )
        if self.amp_dtype is not None:
            message += " If that fails, set SOLVER.AMP.ENABLED False."
        return TrainingDivergedError(message)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"grad_scaler": self.grad_scaler.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if state_dict.get("grad_scaler"):
            self.grad_scaler.load_state_dict(state_dict["grad_scaler"])
