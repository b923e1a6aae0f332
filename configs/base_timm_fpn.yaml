# Faster R-CNN on a timm model under FPN. Name another in both places. The schedule is untuned.
_BASE_: base_r50_fpn.yaml
MODEL:
  WEIGHTS: timm/resnet50.a1_in1k
  BACKBONE: {NAME: build_timm_fpn_backbone}
DA:
  TIMM: {NAME: resnet50.a1_in1k}
