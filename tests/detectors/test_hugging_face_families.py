"""Every family of `AutoModelForObjectDetection`, against `transformers` itself."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers as hf
from hugging_face_models import CLASSES, write_model
from PIL import Image
from torch.testing import assert_close
from torchvision.ops import box_convert
from transformers.models.auto.modeling_auto import MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES

from da_det.data.batches.scale_jitter import resize_image
from da_det.detectors import build_mapper
from da_det.models.builder import load_detector
from da_det.models.model_spec import resolve_model

# `transformers` has no loss for PaddlePaddle's models, which test_hugging_face.py covers.
MODEL_TYPES = [name for name in MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES if name[:3] != "pp_"]
# The preprocessing of Hugging Face's fine-tuning guide.
PADDED = {
    "size": {"max_height": 160, "max_width": 160},
    "do_pad": True,
    "pad_size": {"height": 160, "width": 160},
}
SMALL_PROCESSORS = {
    "rt_detr at 160": partial(hf.RTDetrImageProcessor, size={"height": 160, "width": 160}),
    "rt_detr padded": partial(hf.RTDetrImageProcessor, **PADDED),
    "detr padded": partial(hf.DetrImageProcessor, **PADDED),
}
CASES = [*SMALL_PROCESSORS, *(pytest.param(name, marks=pytest.mark.slow) for name in MODEL_TYPES)]
HEIGHT, WIDTH = 90, 120
BOXES = [[10.5, 20.5, 40.0, 30.0], [60.5, 10.5, 50.0, 70.0]]  # XYWH


@pytest.fixture(scope="module", params=CASES)
def directory(request, tmp_path_factory):
    make_processor = SMALL_PROCESSORS.get(request.param)
    model_type = request.param.split()[0]
    processor = make_processor() if make_processor else None
    return write_model(tmp_path_factory.mktemp("model"), model_type, processor)


@pytest.fixture(scope="module")
def detector(directory):
    return load_detector(resolve_model(directory, overrides=["INPUT.RANDOM_FLIP", "none"]).config)


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    path = tmp_path_factory.mktemp("image") / "image.png"
    pixels = np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((WIDTH, HEIGHT), Image.BICUBIC).save(path)
    annotations = [
        {"bbox": box, "bbox_mode": 1, "category_id": class_id, "area": box[2] * box[3]}
        for class_id, box in enumerate(BOXES)
    ]
    return {"file_name": str(path), "height": HEIGHT, "width": WIDTH, "annotations": annotations}


def preprocess(directory, record):
    """The inputs and labels from the model's own processor."""
    return hf.AutoImageProcessor.from_pretrained(directory)(
        images=Image.open(record["file_name"]),
        annotations={"image_id": 0, "annotations": record["annotations"]},
        do_convert_annotations=True,
        return_tensors="pt",
    )


def assert_processor_size(directory, inputs):
    """The processor keeps the size of an image only if it is one of its output sizes."""
    height, width = inputs["pixel_values"].shape[2:]
    processor = hf.AutoImageProcessor.from_pretrained(directory)
    expected = processor(images=Image.new("RGB", (width, height)), return_tensors="pt")
    assert expected["pixel_values"].shape[2:] == (height, width)


def record_calls(model, calls):
    """Append the keyword arguments and the outputs of each call of `model` to `calls`."""
    return model.register_forward_hook(
        lambda _model, _args, inputs, outputs: calls.append((inputs, outputs)), with_kwargs=True
    )


@torch.no_grad()
def test_inference_has_the_processors_input_and_its_size_at_every_scale(
    directory, detector, record
):
    expected = preprocess(directory, record)
    image = build_mapper(detector.cfg)(record)
    calls = []
    with record_calls(detector.model.eval(), calls):
        (detections,) = detector.detect([image])
        detector.detect([{"image": resize_image(image["image"], 0.25)}])
    (inputs, outputs), (shrunk_inputs, _) = calls
    assert_close(inputs["pixel_values"], expected["pixel_values"], atol=0.02, rtol=0)
    assert_processor_size(directory, shrunk_inputs)

    # The model's boxes are relative to its padded input, as the processor's labels are.
    height, width = expected["pixel_values"].shape[2:]
    boxes = box_convert(outputs.pred_boxes[0], "cxcywh", "xyxy") * torch.tensor([width, height] * 2)
    boxes = boxes.clamp(min=0).minimum(torch.tensor(image["image"].shape[:0:-1] * 2))
    assert len(detections) > 0
    assert torch.cdist(detections.pred_boxes.tensor, boxes, p=1).amin(1).max() < 0.01


def test_training_has_the_processors_labels_and_separates_the_box_losses(
    directory, detector, record
):
    expected = preprocess(directory, record)
    calls = []
    with record_calls(detector.model.train(), calls):
        losses = detector.losses([build_mapper(detector.cfg, is_train=True)(record)])
    ((inputs, outputs),) = calls
    assert_processor_size(directory, inputs)
    for key in ("boxes", "class_labels"):
        assert_close(inputs["labels"][0][key], expected["labels"][0][key], atol=1e-3, rtol=0)
    assert_close(sum(losses.values()), outputs.loss)

    # Every term of the library's loss is in exactly one of the two parts.
    terms = {name: term for name, term in outputs.loss_dict.items() if term.requires_grad}
    weights = torch.autograd.grad(outputs.loss, list(terms.values()), allow_unused=True)
    classification_loss = sum(
        weight * term
        for (name, term), weight in zip(terms.items(), weights, strict=True)
        if weight is not None and name.split("_")[1] in ("ce", "vfl", "mal")
    )
    assert_close(losses["loss_cls"], classification_loss, atol=1e-3, rtol=1e-4)
    assert detector.is_box_loss("loss_box") and not detector.is_box_loss("loss_cls")


def test_the_formula_for_probabilities_follows_the_familys_loss(detector):
    expected = {
        "ForObjectDetectionLoss": 1 / 11,  # the background's weight of 0.1 inflates the odds
        "DeformableDetrForObjectDetectionLoss": 3 / 4,  # positives have a weight of 0.25
    }.get(detector.model.loss_function.__name__, 1 / 2)
    assert detector.calibrate_scores(torch.tensor(0.5)).item() == pytest.approx(expected)
    assert detector.classes == CLASSES
