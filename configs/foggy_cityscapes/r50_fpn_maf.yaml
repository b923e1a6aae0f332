# MAF on ResNet-50-FPN, with da_det's defaults.
_BASE_: r50_fpn_default.yaml
DA: {METHODS: [maf]}
OUTPUT_DIR: output/foggy_cityscapes/r50_fpn_maf
