# da_det's default methods on ResNet-50-FPN.
_BASE_: ../base_r50_fpn.yaml
MODEL: {ROI_HEADS: {NUM_CLASSES: 8}}
DATASETS:
  TRAIN: [cityscapes_detection_train]
  TARGET: [foggy_cityscapes_train]
  TEST: [foggy_cityscapes_val]
INPUT: {MIN_SIZE_TRAIN: [800], MAX_SIZE_TRAIN: 1600, MIN_SIZE_TEST: 800, MAX_SIZE_TEST: 1600}
DA:
  PROTOCOLS: [coco_no_crowd, coco, voc07]
OUTPUT_DIR: output/foggy_cityscapes/r50_fpn_default
