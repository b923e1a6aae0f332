"""What a trainer measures: the test sets, the selection score and the H-divergence."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.evaluation import inference_on_dataset, print_csv_format
from detectron2.utils import comm

from da_det.data.batches.mapper import Mapper
from da_det.data.domain_data import DomainData
from da_det.data.reading.records import Dataset
from da_det.detectors import Detector
from da_det.engine.hooks import DivergenceHook
from da_det.engine.run_inputs import load_test_sets
from da_det.engine.snd_hook import SNDHook
from da_det.engine.step import TEST_MEMORY_ADVICE, translate_out_of_memory
from da_det.evaluation.inference import sample_records
from da_det.evaluation.tiled_inference import iter_detections
from da_det.structures import Batch
from da_det.utils.keywords import call_with_supported_keywords

logger = logging.getLogger(f"detectron2.{__name__}")


def build_measurement_hooks(
    cfg: CfgNode, data: DomainData, mapper: Mapper, write_verdict: bool
) -> list[HookBase]:
    """Return the hooks of model selection and of the H-divergence, where `data` allows them.

    Args:
        cfg: the run's config.
        data: the run's records.
        mapper: the test-time mapper.
        write_verdict: as for `SNDHook`.
    """
    hooks: list[HookBase] = []
    if data.targets and cfg.DA.SELECTION.PERIOD > 0:
        hooks.append(SNDHook(cfg, data=data, mapper=mapper, write_verdict=write_verdict))
    if data.source and data.targets:
        num_images = cfg.DA.DIVERGENCE.IMAGES
        hooks.append(
            DivergenceHook(
                source=sample_records([data.source], num_images),
                targets=[sample_records([target.records], num_images) for target in data.targets],
                mapper=mapper,
                period=cfg.DA.DIVERGENCE.PERIOD,
            )
        )
    return hooks


def run_evaluation(
    trainer_class: Any,
    cfg: CfgNode,
    detector: Detector,
    evaluators: Any,
    test_sets: Mapping[str, Dataset] | None,
) -> dict[str, Any]:
    """Evaluate with the mapper, loaders and evaluators that `trainer_class` builds.

    The other arguments and the result are those of `DomainAdaptiveTrainer.test_detector`.
    """
    names = list(cfg.DATASETS.TEST)
    test_sets = dict(test_sets or {})
    test_sets |= load_test_sets(cfg, [name for name in names if name not in test_sets])
    if evaluators is None:
        evaluators = [
            call_with_supported_keywords(
                trainer_class.build_evaluator, cfg, name, dataset=test_sets[name]
            )
            for name in names
        ]
    elif not isinstance(evaluators, Sequence):
        evaluators = [evaluators]
    tile_mapper = trainer_class.build_test_mapper(cfg) if cfg.DA.TILE else dict

    def predict_batch(batch: Batch) -> list[dict[str, Any]]:
        detections = iter_detections(detector.predict, tile_mapper, batch)
        return [{"instances": instances} for instances in detections]

    results = {}
    for name, evaluator in zip(names, evaluators, strict=True):
        loader = call_with_supported_keywords(
            trainer_class.build_test_loader, cfg, name, dataset=test_sets[name]
        )
        with translate_out_of_memory(TEST_MEMORY_ADVICE):
            results[name] = inference_on_dataset(predict_batch, loader, evaluator)
        if comm.is_main_process():
            logger.info("Evaluation results for %s in csv format:", name)
            print_csv_format(results[name])
    return results[names[0]] if len(results) == 1 else results
