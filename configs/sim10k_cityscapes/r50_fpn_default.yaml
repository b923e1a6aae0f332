# Sim10k to Cityscapes, cars only, by da_det's default methods. DA.METHODS [] gives the baseline.
_BASE_: ../foggy_cityscapes/r50_fpn_default.yaml
MODEL: {ROI_HEADS: {NUM_CLASSES: 1}}
DATASETS:
  TRAIN: [datasets/sim10k/VOC2012]
  TARGET: [cityscapes_detection_train]
  TEST: [cityscapes_detection_val]
DA:
  CLASS_MAP: [
    [motorbike, ""],
    [person, ""], [rider, ""], [truck, ""], [bus, ""], [train, ""], [motorcycle, ""], [bicycle, ""],
  ]
OUTPUT_DIR: output/sim10k_cityscapes/r50_fpn_default
