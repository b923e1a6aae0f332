# KITTI to Cityscapes, cars only, by da_det's default methods. DA.METHODS [] gives the baseline.
_BASE_: ../foggy_cityscapes/r50_fpn_default.yaml
MODEL: {ROI_HEADS: {NUM_CLASSES: 1}}
DATASETS:
  TRAIN: [datasets/kitti/training]
  TARGET: [cityscapes_detection_train]
  TEST: [cityscapes_detection_val]
DA:
  CLASS_MAP: [
    [Car, car], [Van, ""], [Truck, ""], [Tram, ""], [Misc, ""],
    [Pedestrian, ""], [Person_sitting, ""], [Cyclist, ""],
    [person, ""], [rider, ""], [truck, ""], [bus, ""], [train, ""], [motorcycle, ""], [bicycle, ""],
  ]
OUTPUT_DIR: output/kitti_cityscapes/r50_fpn_default
