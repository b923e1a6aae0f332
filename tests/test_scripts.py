"""The scripts, run in new processes as a user runs them."""

import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import ALL_METHODS, ROOT, read_metrics, run_python, run_training, write_config
from torch.testing import assert_close

from da_det import DomainAdaptiveRCNN, DomainMapper
from da_det.data.images.synthetic import write_shapes
from da_det.engine.candidates import ADAPTED_NAME, BASELINE_NAME, CandidateStore
from da_det.models.checkpoint import Checkpointer

pytestmark = pytest.mark.slow

TRAIN_NET = "tools/train_net.py"
NO_MEASUREMENTS = ("DA.SELECTION.PERIOD", 0, "DA.DIVERGENCE.PERIOD", 0)
DETECTRON2_INFERENCE_SCRIPT = """
import sys, torch
from detectron2.config import get_cfg
from detectron2.data.detection_utils import read_image
from detectron2.engine import DefaultPredictor

config, weights, image, output = sys.argv[1:]
cfg = get_cfg()
cfg.merge_from_file(config)
cfg.MODEL.WEIGHTS = weights
predictor = DefaultPredictor(cfg)
assert set(torch.load(weights)["model"]) == set(predictor.model.state_dict())
instances = predictor(read_image(image, "BGR"))["instances"]
assert "da_det" not in sys.modules
torch.save([instances.pred_boxes.tensor, instances.scores, instances.pred_classes], output)
"""


def read_last_values(cfg):
    return {name: value for row in read_metrics(cfg) for name, value in row.items()}


def test_train_net_result_loads_in_unmodified_detectron2(run_config, shapes, tmp_path):
    cfg = run_config("DA.METHODS", ["da_faster", "maf"], "DATASETS.TEST", [shapes.test])
    process = run_python(TRAIN_NET, "--config-file", write_config(cfg, tmp_path), fresh=True)
    assert "Traceback" not in process.stdout + process.stderr  # as from iopath's telemetry
    for name in ("loss_da_instance", "accuracy/maf_res3", "h_divergence/image", "snd", "AP50"):
        assert name in process.stdout

    config_path = Path(cfg.OUTPUT_DIR, "config.yaml")
    config_text = config_path.read_text()
    weights = f"{cfg.OUTPUT_DIR}/model_final.pth"
    command = [TRAIN_NET, "--config-file", config_path]
    assert "AP50-disc" in run_python(*command, "--eval-only", "MODEL.WEIGHTS", weights).stdout
    process = run_python(*command, "--resume", "SOLVER.MOMENTUM", 0.5, check=False)
    assert "MOMENTUM was 0.9" in process.stderr
    assert config_path.read_text() == config_text

    stock_cfg = cfg.clone()
    stock_cfg.defrost()
    del stock_cfg["DA"], stock_cfg.DATASETS["TARGET"]
    stock_cfg.MODEL.META_ARCHITECTURE = "GeneralizedRCNN"
    image = f"{shapes.target_directory}/00001.png"
    arguments = write_config(stock_cfg, tmp_path), weights, image, tmp_path / "expected.pth"
    run_python("-c", DETECTRON2_INFERENCE_SCRIPT, *arguments)

    model = DomainAdaptiveRCNN(cfg).eval()
    Checkpointer(model).load(weights)
    with torch.no_grad():
        instances = model([DomainMapper(cfg, False)({"file_name": image})])[0]["instances"]
    assert len(instances) > 5
    actual = [instances.pred_boxes.tensor, instances.scores, instances.pred_classes]
    assert_close(actual, torch.load(tmp_path / "expected.pth"), atol=1e-3, rtol=0)


def test_setup_error_exits_with_message_and_no_traceback(run_config, tmp_path):
    path = write_config(run_config("DA.METHODS", ["magic"]), tmp_path)
    process = run_python(TRAIN_NET, "--config-file", path, check=False)
    assert process.returncode == 1
    assert "error: Unknown method 'magic'" in process.stderr
    assert "Traceback" not in process.stderr


@pytest.fixture
def port(monkeypatch):
    """A free port, for processes that use no GPU and only the loopback interface."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_torchrun_processes_stay_synchronized(run_config, port, tmp_path):
    cfg = run_config(*NO_MEASUREMENTS)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", port]
    script = ["tests/engine/two_processes.py", "--config-file", write_config(cfg, tmp_path)]
    run_python(*torchrun, *script)
    first, second = (torch.load(Path(cfg.OUTPUT_DIR, f"rank{rank}.pth")) for rank in (0, 1))
    for key in ("num_pseudo_labels", "num_boxes"):
        assert first.pop(key) > 0
        assert second.pop(key) == 0
    assert first["num_fingerprints"] == 10
    assert_close(first, second, atol=0, rtol=0)
    assert_close(first["resumed"], first["uninterrupted"], atol=0, rtol=0)


def test_two_cpu_processes_measure_what_one_does(run_config, shapes, port, tmp_path):
    overrides = ("DA.METHODS", ALL_METHODS, "DA.SELECTION.VALIDATOR", "snd")
    overrides += ("DATASETS.TEST", [shapes.source])
    cfg = run_config(*overrides)
    flags = ["--num-gpus", 2, "--dist-url", "auto", "--config-file", write_config(cfg, tmp_path)]
    assert "World size: 2" in run_python(TRAIN_NET, *flags).stdout
    actual = read_last_values(cfg)
    assert "loss_outside_cls" in actual

    # One process with a learning rate of 0 measures the same final weights.
    overrides += ("MODEL.WEIGHTS", f"{cfg.OUTPUT_DIR}/model_final.pth", "SOLVER.BASE_LR", 0.0)
    reference_cfg = run_config(*overrides, "OUTPUT_DIR", str(tmp_path / "reference"))
    run_training(reference_cfg)
    expected = read_last_values(reference_cfg)
    for name in ("snd", "bbox/AP50"):
        assert actual[name] == pytest.approx(expected[name], rel=1e-4)
        assert actual[name] > 0

    tables = []
    for directory in (cfg.OUTPUT_DIR, reference_cfg.OUTPUT_DIR):
        store = CandidateStore(directory)
        store.load()
        (baseline,) = store.scores[BASELINE_NAME].targets
        (scores,) = store.scores[ADAPTED_NAME].targets
        assert_close(scores.expected_counts, baseline.expected_counts)
        tables.append([scores.detections, scores.reference_detections, scores.restyled_detections])
    for actual_table, expected_table in zip(*tables, strict=True):
        assert len(actual_table) > 0
        for name, column in vars(actual_table).items():
            expected_column = getattr(expected_table, name).float().sort(0).values
            assert_close(column.float().sort(0).values, expected_column, atol=1e-3, rtol=0)


def test_two_machines_join_one_run(run_config, port, tmp_path):
    cfg = run_config(*NO_MEASUREMENTS)
    command = [TRAIN_NET, "--num-machines", 2, "--dist-url", f"tcp://127.0.0.1:{port}"]
    command += ["--config-file", write_config(cfg, tmp_path)]
    with ThreadPoolExecutor(2) as pool:
        first, _ = pool.map(lambda rank: run_python(*command, "--machine-rank", rank), (0, 1))
    assert "World size: 2" in first.stdout
    assert torch.load(Path(cfg.OUTPUT_DIR, "model_final.pth"))["iteration"] == 2


def test_plug_in_example_adapts_with_custom_components(run_config, tmp_path):
    code = (ROOT / "examples/plug_in.py").read_text().split('"""')[2]
    assert sum("da_det" in line for line in code.splitlines()) <= 5
    cfg = run_config("MODEL.META_ARCHITECTURE", "GeneralizedRCNN", "MODEL.WEIGHTS", "")
    log = run_python("examples/plug_in.py", "--config-file", write_config(cfg, tmp_path)).stdout
    assert "RandomBrightness" in log
    assert {"loss_target_cls", "snd", "h_divergence/image"} <= read_last_values(cfg).keys()
    weights = torch.load(Path(cfg.OUTPUT_DIR, "model_final.pth"))["model"]
    assert "roi_heads.box_head.mix.weight" in weights


def test_cityscapes_benchmark_prints_measured_and_published_ap(cityscapes, tmp_path):
    overrides = ["MODEL.WEIGHTS", "", "MODEL.ROI_BOX_HEAD.FC_DIM", 16, "SOLVER.MAX_ITER", 1]
    overrides += ["INPUT.MIN_SIZE_TRAIN", "[48]", "INPUT.MIN_SIZE_TEST", 48]
    command = ["benchmarks/foggy_cityscapes.py", "--output", tmp_path, "--configs", "vgg16_image"]
    stdout = run_python(*command, "--set", *overrides, "DATALOADER.NUM_WORKERS", 0).stdout
    assert re.search(r"vgg16_image +\| voc07 .* \d+\.\d \| 25.7 \[1\]", stdout)


def test_shift_benchmark_caches_results_and_prints_tables(run_config, shapes, tmp_path):
    (tmp_path / "yardstick.yaml").write_text(run_config().dump())
    for seed, split in enumerate(["day_train", "day_test", "fog_train", "fog_test"]):
        write_shapes(tmp_path / "street" / split, 3, "fog" in split, seed)
    (tmp_path / "street" / "source.pth").symlink_to(shapes.weights)
    arguments = [tmp_path, "--output", tmp_path / "out", "--shifts", "fog"]
    command = ["benchmarks/shifts.py", *arguments, "--methods", "source_only", "oracle"]
    first = run_python(*command)
    assert re.search(r"source_only \| \d+\.\d \(.*\n\| oracle +\| \d+\.\d \(", first.stdout)
    assert re.search(r"source_only \| -?0% .*\n\| oracle +\| 100% ", first.stdout)
    repeated = run_python(*command)
    assert (repeated.stdout, repeated.stderr) == (first.stdout, "")
    assert "other settings" in run_python(*command, "--set", "SEED", 5, check=False).stderr


def test_time_to_accuracy_benchmark_compares_with_the_peer(run_config, shapes, tmp_path):
    (tmp_path / "yardstick.yaml").write_text(run_config().dump())
    for seed, split in enumerate(["day_train", "fog_train", "fog_test"]):
        write_shapes(tmp_path / "street" / split, 4, "fog" in split, seed)
    (tmp_path / "street" / "source.pth").symlink_to(shapes.weights)
    arguments = [tmp_path, "--output", tmp_path / "out", "--shifts", "fog", "--divisors", 1]
    command = ["benchmarks/time_to_accuracy.py", *arguments]
    assert re.search(r"peer AP50.*\n.*\n\| fog +\| +\d+\.\d \|", run_python(*command).stdout)
    assert "holds earlier runs" in run_python(*command, check=False).stderr
