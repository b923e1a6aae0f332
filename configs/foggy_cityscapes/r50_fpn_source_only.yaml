# The baseline: the same clear images, and no adaptation.
_BASE_: r50_fpn_default.yaml
DA: {METHODS: []}
OUTPUT_DIR: output/foggy_cityscapes/r50_fpn_source_only
