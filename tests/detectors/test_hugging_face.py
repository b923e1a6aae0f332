import json

import families
import pytest
import torch
import transformers as hf
from detectron2.structures import Boxes, Instances
from helpers import make_mapped_record
from hugging_face_models import write_grounding_dino, write_model, write_owl
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close

from da_det import SetupError, adapt
from da_det.detectors import build_mapper, get_detector_class
from da_det.detectors.hugging_face.canvas import fit_into_canvas, split_into_tiles
from da_det.models.builder import load_detector
from da_det.models.model_spec import resolve_model


@pytest.fixture
def detr_directory(tmp_path):
    return families.write_detr(tmp_path / "detr")


def load_model(directory, **options):
    return load_detector(resolve_model(directory, **options).config)


def map_random_image(detector, path, height, width):
    """Return a smooth random PIL image, and its record after the detector's mapper."""
    pixels = torch.randint(256, (4, 6, 3), dtype=torch.uint8).numpy()
    image = Image.fromarray(pixels).resize((width, height), Image.BICUBIC)
    image.save(path)
    return image, build_mapper(detector.cfg)({"file_name": str(path)})


@given(st.integers(20, 300), st.integers(20, 300), st.floats(0, 1), st.floats(0, 1))
def test_tiles_report_a_small_object_once_at_its_position(height, width, y_fraction, x_fraction):
    top = round(y_fraction * (height - 10))
    left = round(x_fraction * (width - 10))
    image = torch.zeros(3, height, width)
    image[:, top : top + 10, left : left + 10] = 255
    boxes = []
    for tile in split_into_tiles(image, (64, 96), fill=[0, 0, 0]):
        assert tile.pixels.shape == (3, 64, 96)
        points = (tile.pixels[0] > 127).nonzero().flip(1)
        if len(points):
            box = torch.cat([points.amin(0), points.amax(0) + 1])[None]
            detections = Instances((64, 96), pred_boxes=Boxes(box), scores=torch.ones(1))
            boxes += tile.to_image_detections(
                detections, (height, width)
            ).pred_boxes.tensor.tolist()
    assert boxes == [pytest.approx([left, top, left + 10, top + 10], abs=1)]


@pytest.mark.parametrize("size", [(40, 40), (64, 97), (128, 192), (200, 50)])
def test_training_boxes_follow_their_pixels_onto_the_canvas(size):
    image = torch.zeros(3, *size)
    image[:, 10:30, 20:40] = 255
    tile = fit_into_canvas(image, (64, 96), fill=[0, 0, 0])
    points = (tile.pixels[0] > 127).nonzero().flip(1)
    expected = torch.cat([points.amin(0), points.amax(0) + 1]).float()
    assert_close(tile.to_canvas_boxes(torch.tensor([20.0, 10, 40, 30])), expected, atol=1, rtol=0)


@torch.no_grad()
def test_an_enlarged_image_is_detected_in_tiles_of_the_processors_size(tmp_path):
    processor = hf.RTDetrImageProcessor(size={"height": 160, "width": 160})
    detector = load_model(write_model(tmp_path, "rt_detr", processor))
    shapes = []
    detector.model.register_forward_pre_hook(
        lambda _model, _args, inputs: shapes.append(inputs["pixel_values"].shape), with_kwargs=True
    )
    (detections,) = detector.detect([make_mapped_record(226, 226)])
    assert shapes == [(4, 3, 160, 160)]
    assert detections.image_size == (226, 226)
    assert detections.pred_boxes.get_centers().max() > 160


def test_a_configured_size_is_saved_with_its_padding(tmp_path):
    processor = hf.RTDetrImageProcessor(
        size={"max_height": 160, "max_width": 160},
        do_pad=True,
        pad_size={"height": 160, "width": 160},
    )
    sizes = ["INPUT.MIN_SIZE_TEST", 192, "INPUT.MAX_SIZE_TEST", 192]
    detector = load_model(write_model(tmp_path / "model", "rt_detr", processor), overrides=sizes)
    detector.save(tmp_path / "saved")
    saved_processor = hf.AutoImageProcessor.from_pretrained(tmp_path / "saved")
    inputs = saved_processor(images=Image.new("RGB", (100, 50)), return_tensors="pt")
    assert inputs["pixel_mask"].shape == (1, 192, 192)
    assert inputs["pixel_mask"].sum() == 96 * 192


@pytest.mark.parametrize(
    ("overrides", "is_clipped"), [([], True), (["SOLVER.CLIP_GRADIENTS.ENABLED", False], False)]
)
def test_gradients_are_clipped_unless_that_is_disabled(detr_directory, overrides, is_clipped):
    cfg = resolve_model(detr_directory, overrides=overrides).config
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight.grad = torch.full((1, 1), 5.0)
    get_detector_class(cfg).optimizer(cfg, layer).step()
    assert layer.weight.grad.item() == pytest.approx(0.1 if is_clipped else 5)


@torch.no_grad()
def test_classes_can_be_a_subset_of_the_labels_and_absorb_others(detr_directory):
    def predict_classes(*names, class_map=()):
        detector = load_model(detr_directory, classes=names, overrides=["DA.CLASS_MAP", class_map])
        return set(detector.predict([make_mapped_record()])[0].pred_classes.tolist())

    assert predict_classes() == {0}  # this model detects only discs
    assert predict_classes("square", "disc") == {1}
    assert predict_classes("square") == set()
    assert predict_classes("square", class_map=[["disc", "square"]]) == {0}
    with pytest.raises(SetupError, match="has no class 'oval'"):
        predict_classes("oval")


def test_label_ids_that_start_at_1_raise_an_error_with_the_cause(tmp_path):
    directory = write_model(tmp_path, "yolos", id2label={1: "disc", 2: "square"})
    with pytest.raises(SetupError, match=r"id2label in config\.json .* must count from 0"):
        load_model(directory)


def test_a_directory_without_the_heads_weights_raises_an_error(detr_directory):
    model = load_model(detr_directory).model
    weights = {key: value for key, value in model.state_dict().items() if key.startswith("model.")}
    model.save_pretrained(detr_directory, state_dict=weights)
    with pytest.raises(SetupError, match=r"class_labels_classifier|bbox_predictor"):
        load_model(detr_directory)


def test_tracing_names_hugging_faces_exporter(detr_directory):
    with pytest.raises(SetupError, match="optimum-cli export onnx"):
        load_model(detr_directory).trace_detections(torch.zeros(3, 64, 96))


@torch.no_grad()
def test_a_model_without_a_loss_detects_and_does_not_train(tmp_path):
    processor = hf.PPDocLayoutV2ImageProcessor(size={"height": 160, "width": 160})
    detector = load_model(write_model(tmp_path / "model", "pp_doclayout_v2", processor))
    _, record = map_random_image(detector, tmp_path / "image.png", 90, 120)
    assert len(detector.detect([record])[0]) > 0
    with pytest.raises(SetupError, match="--teacher"):
        detector.optimizer(detector.cfg, detector.model)


def test_a_text_segmentation_model_raises_an_error_with_its_type(tmp_path):
    hf.AutoConfig.for_model("pp_ocrv5_mobile_det").save_pretrained(tmp_path)
    hf.PPOCRV5ServerDetImageProcessor().save_pretrained(tmp_path)
    with pytest.raises(SetupError, match="pp_ocrv5_mobile_det, which predicts a segmentation map"):
        load_model(tmp_path)


@torch.no_grad()
@pytest.mark.parametrize("model_type", ["owlv2", "owlvit"])
def test_owl_detects_as_its_own_processor_does_in_a_wide_image(model_type, tmp_path):
    directory = write_owl(tmp_path / "model", model_type)
    detector = load_model(directory)
    detector.set_class_prompts(["Disc", "square"])
    image, record = map_random_image(detector, tmp_path / "image.png", 108, 192)
    processor = hf.AutoProcessor.from_pretrained(directory)
    inputs = processor(images=image, text=[["disc", "square"]], return_tensors="pt")
    (expected,) = processor.post_process_grounded_object_detection(
        detector.model(**inputs), threshold=0.05, target_sizes=[(108, 192)]
    )
    expected_boxes = Boxes(expected["boxes"])
    expected_boxes.clip((108, 192))

    (detections,) = detector.predict([record])
    distances, matches = torch.cdist(detections.pred_boxes.tensor, expected_boxes.tensor).min(1)
    assert len(detections) > 5 and distances.max() < 1
    assert_close(detections.scores, expected["scores"][matches], atol=0.01, rtol=0)
    assert_close(detections.pred_classes, expected["labels"][matches])
    with pytest.raises(SetupError, match="--teacher"):
        detector.losses([record])


@torch.no_grad()
def test_grounding_dinos_class_is_that_of_the_best_token(tmp_path):
    detector = load_model(write_grounding_dino(tmp_path, ["car", "truck", "pick", "-", "up"]))
    detector.set_class_prompts(["car", "pick-up", "truck"])

    def set_outputs(_model, _inputs, outputs):
        # The tokens are: [CLS] car . pick - up . truck . [SEP]
        outputs.logits.fill_(-10)
        outputs.logits[0, 0, [1, 7]] = torch.tensor([1.0, 3.0])  # decoded as "car truck"
        outputs.logits[0, 1, [3, 4, 5]] = 2.0  # decoded as "pick - up"
        outputs.logits[0, 2, [0, 2, 1]] = torch.tensor([5.0, 5.0, 0.0])  # separators are no class
        outputs.pred_boxes.fill_(0.5)

    detector.model.register_forward_hook(set_outputs)
    (detections,) = detector.detect([make_mapped_record()])
    assert detections.pred_classes.tolist() == [2, 1, 0]
    assert_close(detections.scores, torch.tensor([3.0, 2.0, 0.0]).sigmoid())
    assert detections.pred_boxes.tensor[0].tolist() == [24, 16, 72, 48]

    detector.set_class_prompts(["car"] * 8)
    with pytest.raises(SetupError, match=r"18 tokens.* at most 16"):
        detector.detect([make_mapped_record()])


@pytest.mark.slow
def test_new_class_layers_keep_their_order_through_both_stages(detr_directory, shapes, tmp_path):
    classes = ["triangle", "disc", "square"]
    adapt(
        detr_directory,
        classes=classes,
        source=shapes.source,
        target=shapes.target_directory,
        output=tmp_path / "run",
        overrides=[
            *families.get_tiny_overrides(),
            "DA.NEW_CLASS_LAYERS",
            True,
            "SOLVER.MAX_ITER",
            1,
        ],
    )
    id2label = json.loads((tmp_path / "run/config.json").read_text())["id2label"]
    assert list(id2label.values()) == classes == load_model(tmp_path / "run").classes
