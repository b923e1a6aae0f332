"""`transfer_style`, and the methods `restyle` and `translator`."""

from pathlib import Path

import pytest
import torch
from helpers import build_tiny_model, make_batch, make_mapped_record, make_tiny_config, run_training
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from da_det import SetupError
from da_det.layers.styles import Translator, transfer_style
from da_det.methods.restyle import Restyle
from da_det.models.builder import load_detector

pytestmark = pytest.mark.usefixtures("storage")


def add_haze(pixels):
    """Apply the atmospheric scattering model, with the densest haze at the top."""
    transmission = torch.linspace(0.2, 0.8, pixels.shape[1])[:, None]
    return transmission * pixels + (1 - transmission) * 220


def test_haze_is_transferred_from_another_scene():
    scene = 255 * torch.rand(3, 128, 256)
    reference = add_haze(255 * torch.rand(3, 128, 256))
    error = (transfer_style(scene, reference) - add_haze(scene)).abs().mean()
    assert error < 0.05 * (scene - add_haze(scene)).abs().mean()


@given(*[st.integers(1, 70)] * 4)
def test_transfer_accepts_any_sizes_and_is_identity_on_itself(
    height, width, reference_height, reference_width
):
    scene = torch.randint(256, (3, height, width), dtype=torch.uint8)
    assert_close(transfer_style(scene, scene), scene.float(), atol=1e-3, rtol=0)
    reference = torch.zeros(3, reference_height, reference_width, dtype=torch.uint8)
    restyled = transfer_style(scene, reference)
    assert restyled.shape == scene.shape
    assert 0 <= restyled.min() <= restyled.max() <= 255


@pytest.mark.parametrize("level", [0, 128, 255])
def test_uniform_reference_keeps_objects_visible(level):
    pixels = torch.zeros(3, 64, 96)
    pixels[:, 20:28, 40:48] = 255
    uniform = torch.full((3, 64, 96), level)
    assert_close(transfer_style(pixels, uniform), pixels, atol=1e-3, rtol=0)
    noisy = (uniform + torch.randint(-1, 2, uniform.shape)).clamp(0, 255)
    restyled = transfer_style(pixels, noisy)
    assert restyled[:, 20:28, 40:48].mean() - restyled[:, 29:33, 40:48].mean() > 1


def test_restyle_changes_only_source_pixels_with_strength_from_0_to_1():
    source, target = make_batch()
    target["image"] //= 8
    means = []
    for _ in range(100):
        new_source, new_target = Restyle().change_batch([source, target])
        assert new_source["instances"] is source["instances"]
        assert new_target is target
        means.append(new_source["image"].mean())
    assert_close(max(means), source["image"].float().mean())
    assert abs(min(means) - target["image"].float().mean()) < 1


def test_every_target_is_a_reference_if_targets_outnumber_sources():
    batch = [make_mapped_record(domain=domain) for domain in range(3)]
    batch[0]["image"].random_(112, 144)  # low contrast, since a fifth of it always remains
    batch[1]["image"].random_(0, 4)
    batch[2]["image"].random_(252, 256)
    means = [Restyle().change_batch(batch)[0]["image"].mean() for _ in range(30)]
    assert min(means) < 5
    assert max(means) > 250


def test_target_images_skip_backbone_if_no_method_reads_them():
    model = build_tiny_model(make_tiny_config("fpn", "DA.METHODS", ["restyle"]))
    batch_sizes = []
    model.backbone.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    model([*make_batch(), make_mapped_record(domain=1)])
    assert batch_sizes == [1]


def test_translator_starts_as_identity_and_preserves_geometry():
    translator = Translator()
    impulse = torch.zeros(3, 64, 96)
    impulse[:, 20, 70] = 255
    assert_close(translator(impulse), impulse)
    translator.change.weight.data.normal_(0, 0.02)
    translated = translator(impulse)
    assert not torch.allclose(translated, impulse, atol=1)
    assert translated.sum(0).argmax() == 20 * 96 + 70


def test_translator_learns_to_dehaze_unseen_scenes():
    model = build_tiny_model(make_tiny_config("fpn", "DA.METHODS", ["translator"]))
    optimizer = torch.optim.SGD(model.translator.parameters(), lr=0.002, momentum=0.9)
    for _ in range(60):
        source, target = make_batch()
        losses = model([source, target | {"image": add_haze(target["image"])}])
        optimizer.zero_grad()
        losses["loss_translator"].backward()
        optimizer.step()
    scene = make_mapped_record()["image"].float()
    haze_error = (add_haze(scene) - scene).abs().mean()
    assert (model.translator(add_haze(scene)) - scene).abs().mean() < 0.5 * haze_error
    assert (model.translator(scene) - scene).abs().mean() < 0.25 * haze_error


def test_translator_is_saved_and_required_for_inference(run_config, tmp_path):
    methods = ("DA.METHODS", ["mean_teacher", "translator"])
    checkpoint = run_training(run_config(*methods))
    assert checkpoint["model"]["translator.change.weight"].any()
    checkpoint["model"]["translator.change.bias"] += 0.5
    modified_path = str(tmp_path / "modified.pth")
    torch.save(checkpoint, modified_path)

    inputs = [make_mapped_record(domain=1)]
    top_scores = set()
    for path in (str(Path(tmp_path, "run/model_final.pth")), modified_path):
        detector = load_detector(run_config(*methods, "MODEL.WEIGHTS", path))
        top_scores.add(detector.predict(inputs)[0].scores[0].item())
    assert len(top_scores) == 2

    source_free = ("DATASETS.TRAIN", [], "OUTPUT_DIR", str(tmp_path / "source_free"))
    weights = run_training(run_config(*methods, *source_free, "MODEL.WEIGHTS", modified_path))
    key = "translator.change.bias"
    assert_close(weights["model"][key], checkpoint["model"][key])
    with pytest.raises(SetupError, match=r"Add translator to DA\.METHODS"):
        load_detector(run_config("MODEL.WEIGHTS", modified_path))
