"""Optimisers with Detectron2's parameter groups and clipping, and multi-tensor kernels."""

import torch
from detectron2.config import CfgNode
from detectron2.solver import build_optimizer
from torch import Tensor, nn

_ADAM_DECAY_RATES = (0.9, 0.99)  # PyTorch's 0.999 averages over more steps than a short run has


class FusedSGD(torch.optim.SGD):
    """Computes the update of Detectron2's `build_optimizer`, including per-parameter clipping."""

    def __init__(self, cfg: CfgNode, model: nn.Module, use_fused_kernel: bool = True) -> None:
        """
        Args:
            cfg: its `SOLVER` keys configure the optimiser.
            model: the model to optimise.
            use_fused_kernel: if False, use PyTorch's foreach implementation, as Detectron2 does.
        """
        super().__init__(build_optimizer(cfg, model).param_groups)
        self.clip_options = cfg.SOLVER.CLIP_GRADIENTS
        self.use_fused_kernel = use_fused_kernel

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if group["momentum"] and parameter.grad is not None:
                    # The kernel cannot create some buffers and update others. None becomes zeros.
                    self.state[parameter].setdefault("momentum_buffer", None)
        _prepare_step(self, self.clip_options, self.use_fused_kernel)
        super().step()


class FusedAdamW(torch.optim.AdamW):
    """AdamW with the learning rates, weight decays and clipping of `build_optimizer`."""

    def __init__(self, cfg: CfgNode, model: nn.Module) -> None:
        """
        Args:
            cfg: its `SOLVER` keys configure the optimiser, except for the momentum.
            model: the model to optimise.
        """
        groups = [
            {key: group[key] for key in ("params", "lr", "weight_decay")}
            for group in build_optimizer(cfg, model).param_groups
        ]
        super().__init__(groups, betas=_ADAM_DECAY_RATES)
        self.clip_options = cfg.SOLVER.CLIP_GRADIENTS

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        _prepare_step(self, self.clip_options, use_fused_kernel=True)
        super().step()


def _prepare_step(
    optimizer: torch.optim.Optimizer, clip_options: CfgNode, use_fused_kernel: bool
) -> None:
    """Select each group's kernel, give its tensors the parameters' strides, and clip gradients.

    The kernel is selected in each step, since loading a checkpoint replaces the groups' settings.
    """
    gradients = []
    for group in optimizer.param_groups:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        is_supported = all(parameter.is_cpu or parameter.is_cuda for parameter in parameters)
        group["fused"] = use_fused_kernel and is_supported
        group["foreach"] = not group["fused"]
        for parameter in parameters:
            parameter.grad = _match_memory_format(parameter.grad, parameter)
            gradients.append(parameter.grad)
            state = optimizer.state.get(parameter, {})
            for name in state.keys() & {"momentum_buffer", "exp_avg", "exp_avg_sq"}:
                state[name] = _match_memory_format(state[name], parameter)
    if clip_options.ENABLED and gradients:
        _clip_gradients(gradients, clip_options)


def _clip_gradients(gradients: list[Tensor], options: CfgNode) -> None:
    limit = options.CLIP_VALUE
    if options.CLIP_TYPE == "value":
        torch._foreach_clamp_min_(gradients, -limit)
        torch._foreach_clamp_max_(gradients, limit)
        return
    norms = torch.stack(torch._foreach_norm(gradients, options.NORM_TYPE))
    # Python floats, since a GPU would launch one kernel for each factor that is a tensor.
    factors = (limit / (norms + 1e-6)).clamp(max=1).tolist()
    if min(factors) < 1:
        torch._foreach_mul_(gradients, factors)


def _match_memory_format(values: Tensor | None, parameter: Tensor) -> Tensor:
    """Return `values`, or zeros, with the strides of `parameter`. The kernel ignores strides."""
    if values is None:
        return torch.zeros_like(parameter)
    if values.stride() == parameter.stride():
        return values
    if values.squeeze().stride() == parameter.squeeze().stride():
        return values
    return torch.empty_like(parameter).copy_(values)
