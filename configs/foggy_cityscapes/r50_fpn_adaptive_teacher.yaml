# The method of Adaptive Teacher (Li et al. 2022), on da_det's detector and schedule.
_BASE_: r50_fpn_default.yaml
DA:
  METHODS: [mean_teacher, da_faster]
  DA_FASTER: {FEATURES: [res4], INSTANCE: false, LAMBDA: 0.1}
  REPEAT_RARE_CLASSES: false
  MEAN_TEACHER:
    REGRESS: false
    DISTORT_SOURCE: true
    WEIGHT: 1.0
    WEIGHT_BY_SURVEY: false
    FLIP: false
    ZOOM: 1.0
    GAMMA: 1.0
    THRESHOLDS: [0.8, 0.8]
    BURN_IN: 0.625  # 20,000 steps
    MEMORY: 0.078125  # a decay of 0.9996 over 32,000 steps
OUTPUT_DIR: output/foggy_cityscapes/r50_fpn_adaptive_teacher
