"""A detector of your own in one file: torchvision's Faster R-CNN on MobileNetV3.

    da-det adapt --import examples/own_detector.py --config mobile_rcnn --weights your.pth \\
        --source data/source.json --target data/new_site --output run
"""

from detectron2.structures import Boxes, Instances
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn

import da_det


@da_det.DETECTORS.register("mobile_rcnn")
class MobileRCNN(da_det.Detector):
    @classmethod
    def configure(cls, cfg):
        cfg.INPUT.update(FORMAT="RGB", MIN_SIZE_TRAIN=(320,), MIN_SIZE_TEST=320)
        cfg.INPUT.update(MAX_SIZE_TRAIN=640, MAX_SIZE_TEST=640)

    @classmethod
    def build(cls, cfg):
        num_classes = cfg.MODEL.ROI_HEADS.NUM_CLASSES + 1  # torchvision's class 0 is the background
        model = fasterrcnn_mobilenet_v3_large_320_fpn(
            num_classes=num_classes, weights_backbone=None
        )
        # da_det rescales images on purpose, so the model must not resize them again.
        model.transform.resize = skip_resize
        return model

    def losses(self, batch):
        targets = []
        for record in batch:
            labels = record["instances"].to(self.device)
            targets.append({"boxes": labels.gt_boxes.tensor, "labels": labels.gt_classes + 1})
        return self.model(self.preprocess_images(batch), targets)

    def detect(self, batch):
        outputs = self.model(self.preprocess_images(batch))
        return [
            Instances(
                tuple(record["image"].shape[1:]),
                pred_boxes=Boxes(output["boxes"]),
                scores=output["scores"],
                pred_classes=output["labels"] - 1,
            )
            for record, output in zip(batch, outputs, strict=True)
        ]

    def preprocess_images(self, batch):
        """Return (3, H, W) tensors with values from 0 to 1, as torchvision expects."""
        return [record["image"].to(self.device) / 255 for record in batch]


def skip_resize(image, target):
    return image, target
