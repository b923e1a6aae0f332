"""The frozen, pretrained timm model from which the foundation teacher takes its features."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from huggingface_hub import (
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from torch import Tensor

from da_det.detectors.optimized.precision import has_fast_bfloat16
from da_det.errors import SetupError

DETAIL_PIXELS_PER_PATCH = 8

_NUM_FEATURE_MAPS = 4
_MAX_STRIDE = 16
_DETAIL_NOISE_LEVEL = 4.0  # grey levels; keeps contrast normalisation from amplifying flat regions
_WEIGHTS_FILE_NAME = "model.safetensors"
_HUB_TIMEOUT_SECONDS = 5


class ImageFeatures(NamedTuple):
    """The head's inputs for one image of h x w patches."""

    patches: Tensor  # (h, w, C), the backbone's concatenated feature maps
    detail: Tensor  # (8h, 8w), the grey image with its local brightness and contrast normalised


class FrozenBackbone:
    """Extracts feature maps at four depths of a timm model, on one grid of patches."""

    def __init__(self, name: str, device: str, allows_bfloat16: bool = True) -> None:
        """
        Args:
            name: as `DA.FOUNDATION_TEACHER.BACKBONE`.
            device: as `MODEL.DEVICE`.
            allows_bfloat16: whether to compute in bfloat16 if the device has instructions for it.
        """
        self.device = torch.device(device)
        if self.device.type == "cuda":
            has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            has_bfloat16 = self.device.type == "cpu" and has_fast_bfloat16()
        self.dtype = torch.bfloat16 if allows_bfloat16 and has_bfloat16 else torch.float32
        self._model = _create_model(name).eval().requires_grad_(False).to(self.device, self.dtype)
        if self.device.type == "cpu" and self.dtype == torch.bfloat16:
            # PyTorch's fused attention takes 2.5 times as long there as two matrix products.
            for module in self._model.modules():
                if hasattr(module, "fused_attn"):
                    module.fused_attn = False

        stages = self._model.feature_info
        self._stage_indices = sorted(
            {
                len(stages) - 1 - k * len(stages) // _NUM_FEATURE_MAPS
                for k in range(_NUM_FEATURE_MAPS)
            }
        )
        self.patch_size: int = min(stages[-1]["reduction"], _MAX_STRIDE)
        self.num_channels = sum(stages[index]["num_chs"] for index in self._stage_indices)
        self.bytes_per_patch = (
            self.num_channels + DETAIL_PIXELS_PER_PATCH**2
        ) * self.dtype.itemsize
        config = self._model.pretrained_cfg
        self._mean = 255 * torch.tensor(config["mean"], device=self.device).view(-1, 1, 1)
        self._std = 255 * torch.tensor(config["std"], device=self.device).view(-1, 1, 1)

    @torch.no_grad()
    def extract_features(self, pixels: Tensor, grid_size: tuple[int, int]) -> ImageFeatures:
        """Resize (3, H, W) RGB `pixels` in [0, 255] to `grid_size` patches, and encode them."""
        size = [self.patch_size * side for side in grid_size]
        pixels = pixels.to(self.device, torch.float32)[None]
        is_downscaling = size[0] < pixels.shape[2]
        pixels = F.interpolate(pixels, size, mode="bicubic", antialias=is_downscaling).clamp(0, 255)
        feature_maps = self._model.forward_intermediates(
            ((pixels - self._mean) / self._std).to(self.dtype),
            indices=self._stage_indices,
            norm=True,
            intermediates_only=True,
        )
        patches = torch.cat([F.adaptive_avg_pool2d(x, grid_size) for x in feature_maps], 1)
        detail = _normalize_contrast(pixels.mean(1, keepdim=True), grid_size)
        return ImageFeatures(patches[0].permute(1, 2, 0).contiguous(), detail[0, 0].to(self.dtype))


def get_download_size(name: str) -> int:
    """Return the bytes that the backbone `name` has to download, or 0 if it is on this machine.

    Raises:
        SetupError: if timm has no such weights, or within seconds if the hub is unreachable.
    """
    repository = _get_repository(name)
    if repository is None or _get_cached_weights(repository):
        return 0
    try:
        url = hf_hub_url(repository, _WEIGHTS_FILE_NAME)
        return get_hf_file_metadata(url, timeout=_HUB_TIMEOUT_SECONDS).size or 0
    except Exception as error:  # the HTTP client's errors share no base class with the hub's
        raise SetupError(
            f"Cannot download the foundation teacher's backbone, {repository}, from huggingface.co "
            f"({type(error).__name__})."
        ) from error


def _get_repository(name: str) -> str | None:
    """Return the hub repository of the backbone `name`, or None for a local directory."""
    import timm  # imported on demand, since that takes seconds

    if name.startswith("local-dir:"):
        return None
    try:
        config = timm.models.get_pretrained_cfg(name.removeprefix("timm/"))
    except RuntimeError:  # an unknown tag
        config = None
    if config is None or not config.hf_hub_id:
        raise SetupError(
            f"DA.FOUNDATION_TEACHER.BACKBONE is {name!r}, for which timm has no pretrained "
            "weights. Name a model of timm.list_pretrained(), or local-dir:DIRECTORY."
        )
    return config.hf_hub_id


def _get_cached_weights(repository: str) -> str | None:
    path = try_to_load_from_cache(repository, _WEIGHTS_FILE_NAME)
    return path if isinstance(path, str) else None


def _create_model(name: str) -> Any:
    import timm

    get_download_size(name)  # fails at once without a network, where a download would retry
    repository = _get_repository(name)
    try:
        options: dict[str, Any] = {"pretrained": True}
        if repository is not None:  # timm would contact the hub even for cached weights
            path = _get_cached_weights(repository) or hf_hub_download(
                repository, _WEIGHTS_FILE_NAME
            )
            options["pretrained_cfg_overlay"] = {"file": path, "custom_load": False}
        try:
            model = timm.create_model(name.removeprefix("timm/"), dynamic_img_size=True, **options)
        except TypeError:  # only transformers with position embeddings take that argument
            model = timm.create_model(name.removeprefix("timm/"), **options)
    except (RuntimeError, OSError, ValueError) as error:
        raise SetupError(
            f"Cannot load DA.FOUNDATION_TEACHER.BACKBONE {name!r}: {error}."
        ) from error
    if not hasattr(model, "forward_intermediates"):
        raise SetupError(
            f"DA.FOUNDATION_TEACHER.BACKBONE is {name!r}, which has no forward_intermediates(). "
            "Name a vision transformer or a convolutional network that has."
        )
    return model


def _normalize_contrast(grey: Tensor, grid_size: tuple[int, int]) -> Tensor:
    """Return (1, 1, 8h, 8w) edges of the (1, 1, H, W) image `grey`, independent of its lighting."""
    size = [DETAIL_PIXELS_PER_PATCH * side for side in grid_size]

    def compute_local_mean(image: Tensor) -> Tensor:
        patch_means = F.avg_pool2d(image, DETAIL_PIXELS_PER_PATCH)
        local_means = F.avg_pool2d(patch_means, 3, 1, 1, count_include_pad=False)
        return F.interpolate(local_means, size, mode="bilinear")

    grey = F.interpolate(grey, size, mode="bilinear", antialias=True)
    edges = grey - compute_local_mean(grey)
    return edges / (compute_local_mean(edges.abs()) + _DETAIL_NOISE_LEVEL)
