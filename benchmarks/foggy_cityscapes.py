#!/usr/bin/env python
"""Train the Foggy Cityscapes configs, and print their AP50 beside the published figures."""

import argparse
from pathlib import Path

from runs import ROOT, train_and_read_metrics
from tabulate import tabulate

from da_det.data.formats.cityscapes import CLASSES
from da_det.engine.run import load_config
from da_det.evaluation.protocols import get_result_key

CONFIG_DIRECTORY = ROOT / "configs" / "foggy_cityscapes"
PUBLISHED_AP50 = {
    "vgg16_source_only": "18.8 [1]",
    "vgg16_image": "25.7 [1]",
    "vgg16_instance": "26.3 [1]",
    "vgg16_image_instance": "26.6 [1]",
    "vgg16_da_faster": "27.6 [1]",
    "vgg16_maf": "34.0 [2]",
    "vgg16_oracle": "",
    "r50_fpn_source_only": "24.9 [3]",
    "r50_fpn_da_faster": "41.0 [3]",
    "r50_fpn_maf": "",
    "r50_fpn_adaptive_teacher": "",
    "r50_fpn_aldi": "",
    "r50_fpn_default": "",
}
SOURCES = """
Final weights on foggy val at beta 0.02. Compare only figures under one protocol.
[1] Chen et al. 2018, table 2.
[2] He and Zhang 2019, as commonly quoted; not checked against the paper.
[3] krumo/Domain-Adaptive-Faster-RCNN-PyTorch, on ResNet-50-C4 rather than FPN."""


def main(args: argparse.Namespace) -> None:
    rows = []
    for name in args.configs:
        config = CONFIG_DIRECTORY / f"{name}.yaml"
        overrides = ["SEED", str(args.seed), *args.set]
        protocol = load_config(config, overrides).DA.PROTOCOLS[0]
        flags = ["--num-gpus", str(args.num_gpus), "--config-file", str(config)]
        metrics = train_and_read_metrics(args.output / f"{name}_seed{args.seed}", flags + overrides)
        key = get_result_key("bbox", protocol) + "/AP50"
        per_class = [metrics.get(f"{key}-{label}") for label in CLASSES]
        rows.append([name, protocol, *per_class, metrics[key], PUBLISHED_AP50[name]])
    headers = ["config", "protocol", *CLASSES, "AP50", "published"]
    print(tabulate(rows, headers, tablefmt="github", floatfmt=".1f"))
    print(SOURCES)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--configs", nargs="+", default=list(PUBLISHED_AP50), choices=PUBLISHED_AP50
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--num-gpus", type=int, default=1)
    parser.add_argument("--output", type=Path, default=Path("output/foggy_cityscapes"))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY VALUE", help="overrides")
    main(parser.parse_args())
