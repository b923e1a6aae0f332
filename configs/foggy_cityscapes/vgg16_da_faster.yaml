# DA Faster R-CNN with all three losses, under the papers' protocol. The other VGG16 configs build on it.
_BASE_: ../base_vgg16.yaml
MODEL:
  PROPOSAL_GENERATOR: {MIN_SIZE: 9}  # 16 pixels of the image before it is resized
  ROI_HEADS: {NUM_CLASSES: 8}
  ROI_BOX_HEAD: {POOLER_TYPE: ROIPool}
DATASETS:
  TRAIN: [cityscapes_detection_train]
  TARGET: [foggy_cityscapes_train]
  TEST: [foggy_cityscapes_val]
# The authors average the gradients of a source and a target image, which halves the detection
# loss. Detectron2 has no weight for that, so BASE_LR is halved and all other terms are doubled.
SOLVER: {BASE_LR: 0.0005, WEIGHT_DECAY: 0.001}
DA:
  METHODS: [da_faster]
  DA_FASTER: {LAMBDA: 0.2}
  ROIS_PER_IMAGE: 2000  # the authors align every proposal
  TRAIN_ON_CROWDS: true
  PROTOCOLS: [voc07, coco_no_crowd, coco]
  PAPER_DISCRIMINATORS: true
OUTPUT_DIR: output/foggy_cityscapes/vgg16_da_faster
