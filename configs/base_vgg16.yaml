# Faster R-CNN on VGG16 from ImageNet, with the settings of DA Faster R-CNN's authors.
# foggy_cityscapes/vgg16_da_faster.yaml adds their RoIPool, and docs/benchmarks.md lists what differs.
MODEL:
  META_ARCHITECTURE: DomainAdaptiveRCNN
  WEIGHTS: timm/vgg16.tv_in1k
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE: {NAME: build_vgg16_backbone, FREEZE_AT: 2}
  ANCHOR_GENERATOR: {SIZES: [[128, 256, 512]], OFFSET: 0.5}
  PROPOSAL_GENERATOR: {MIN_SIZE: 16}
  RPN:
    IN_FEATURES: [vgg5]
    BOUNDARY_THRESH: 0  # anchors that cross the image's border do not train
    SMOOTH_L1_BETA: 0.1111  # 1 / sigma^2, for Caffe's sigma of 3
    POST_NMS_TOPK_TEST: 300
  ROI_HEADS:
    NAME: StandardROIHeads
    IN_FEATURES: [vgg5]
    BATCH_SIZE_PER_IMAGE: 128
    NMS_THRESH_TEST: 0.3
    SCORE_THRESH_TEST: 0.05
  ROI_BOX_HEAD:
    NAME: VGGBoxHead
    NUM_FC: 2
    FC_DIM: 4096
    POOLER_RESOLUTION: 7
    SMOOTH_L1_BETA: 1.0
INPUT:
  FORMAT: RGB
  MIN_SIZE_TRAIN: [600]
  MAX_SIZE_TRAIN: 1200
  MIN_SIZE_TEST: 600
  MAX_SIZE_TEST: 1200
SOLVER:
  IMS_PER_BATCH: 2
  BASE_LR: 0.001
  WEIGHT_DECAY: 0.0005
  BIAS_LR_FACTOR: 2.0
  WARMUP_ITERS: 0
  STEPS: [50000]
  MAX_ITER: 70000
VERSION: 2
