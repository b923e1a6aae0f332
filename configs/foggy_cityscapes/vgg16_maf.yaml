# MAF, at its authors' image size and schedule.
_BASE_: vgg16_da_faster.yaml
MODEL: {PROPOSAL_GENERATOR: {MIN_SIZE: 10}}
DA:
  METHODS: [maf]
  MAF: {LAMBDA: 0.2, INSTANCE_WEIGHT: 0.2}  # doubled, as the base config explains
INPUT: {MIN_SIZE_TRAIN: [640], MAX_SIZE_TRAIN: 1280, MIN_SIZE_TEST: 640, MAX_SIZE_TEST: 1280}
SOLVER: {STEPS: [40000]}
OUTPUT_DIR: output/foggy_cityscapes/vgg16_maf
