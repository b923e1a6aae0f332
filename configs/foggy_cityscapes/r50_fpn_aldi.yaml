# The method of ALDI++ (Kay et al. 2025), on da_det's detector and schedule.
_BASE_: r50_fpn_default.yaml
DA:
  METHODS: [mean_teacher]
  REPEAT_RARE_CLASSES: false
  MEAN_TEACHER:
    SOFT: true
    RESTART: true
    MASK_PATCHES: true
    DISTORT_SOURCE: true
    WEIGHT: 1.0
    WEIGHT_BY_SURVEY: false
    REGRESS: true
    FLIP: false
    ZOOM: 1.0
    GAMMA: 1.0
    THRESHOLDS: [0.8, 0.8]
    BURN_IN: 0.5
    MEMORY: 0.078125  # a decay of 0.9996 over 32,000 steps
OUTPUT_DIR: output/foggy_cityscapes/r50_fpn_aldi
