import io
import warnings

import onnx
import onnxruntime
import torch
from helpers import build_tiny_model, make_mapped_record, make_tiny_config
from torch.testing import assert_close

PRE_NMS_TOPK = 50


class TracedDetector(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, image):
        detections = self.model.detector.trace_detections(image)
        return detections.pred_boxes.tensor, detections.scores


@torch.no_grad()
def test_an_rcnns_graph_selects_at_most_the_configured_number_of_anchors():
    cfg = make_tiny_config("fpn", "DA.SPEEDUPS", False, "MODEL.RPN.PRE_NMS_TOPK_TEST", PRE_NMS_TOPK)
    model = build_tiny_model(cfg).eval()
    image = make_mapped_record()["image"].float()
    expected = model.inference([{"image": image}], do_postprocess=False)[0]
    assert_close(
        model.detector.trace_detections(image).pred_boxes.tensor, expected.pred_boxes.tensor
    )

    stream = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            TracedDetector(model).eval(),
            (image,),
            stream,
            input_names=["image"],
            dynamic_axes={"image": {1: "height", 2: "width"}},
            opset_version=16,
            dynamo=False,
        )
    graph = onnx.load_from_string(stream.getvalue())
    k_names = [node.input[1] for node in graph.graph.node if node.op_type == "TopK"]
    graph.graph.output.extend(onnx.ValueInfoProto(name=name) for name in k_names)
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    k_values = [k.item() for k in session.run(k_names, {"image": image.numpy()})]
    assert max(k_values) == PRE_NMS_TOPK  # the finest level has 16 * 24 * 3 anchors
