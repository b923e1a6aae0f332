import json
import shlex

import pytest
import torch
from helpers import run_python, write_config
from hypothesis import given
from hypothesis import strategies as st

from da_det.cli import main
from da_det.cli.arguments import parse_arguments
from da_det.utils.class_flag import format_class_names

LAUNCH_CODE = "import da_det_launcher; da_det_launcher.main()"


@pytest.fixture
def model_flags(run_config, tmp_path):
    return ["--config", str(write_config(run_config(), tmp_path))]


def parse_command(command_line):
    return parse_arguments(shlex.split(command_line))


def test_help_and_check_do_not_import_pytorch(shapes):
    for tokens in (["--help"], ["check", shapes.test, "--json"]):
        process = run_python("-X", "importtime", "-m", "da_det_launcher", *tokens)
        assert "da_det.cli" in process.stderr
        assert " torch" not in process.stderr
    assert json.loads(process.stdout)["images"] == 3


@pytest.mark.slow
def test_launcher_initializes_the_package_before_importing_plugins(model_flags, shapes, tmp_path):
    plugin_path = tmp_path / "plugin.py"
    plugin_path.write_text("from da_det import METHODS; print('maf' in METHODS)")
    tokens = "evaluate", *model_flags, "--import", plugin_path, shapes.test, "--json"
    lines = run_python("-c", LAUNCH_CODE, *tokens).stdout.splitlines()
    assert "True" in lines
    assert json.loads(lines[-1])["images"] == 3


@pytest.mark.slow
@pytest.mark.parametrize("order", ["da_det, detectron2.modeling", "detectron2.modeling, da_det"])
def test_import_registers_components_in_either_order(order):
    statements = [
        f"import sys; sys.argv = ['da-det']; import {order}",
        "detectron2.modeling.META_ARCH_REGISTRY.get('DomainAdaptiveRCNN')",
        "print(*dict(detectron2.modeling.BACKBONE_REGISTRY))",
    ]
    backbones = run_python("-c", "; ".join(statements)).stdout
    assert "vgg" in backbones
    assert "timm" in backbones


@pytest.mark.slow
def test_missing_detectron2_gives_installation_instructions():
    prefix = "import sys; sys.modules['detectron2'] = None;"
    assert "conda-forge" in run_python("-c", prefix + "import da_det", check=False).stderr
    process = run_python("-c", prefix + LAUNCH_CODE, "evaluate", "x", check=False)
    assert process.returncode == 1
    assert process.stderr.startswith("error: da_det needs Detectron2")


def test_version_prints_libraries_and_device(capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(["--version"])
    output = capsys.readouterr().out
    assert exit_info.value.code == 0
    assert output.startswith("da_det ")
    assert f"torch {torch.__version__.partition('+')[0]}" in output
    assert f"Device: {'cuda' if torch.cuda.is_available() else 'cpu'}" in output


def test_overrides_are_separated_from_files_and_flag_values(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "IMG_1.JPG").touch()
    (tmp_path / "names.txt").write_text("red cell\r\nb,c\n\n")
    arguments = parse_command(
        "predict INPUT.X [1] IMG_1.JPG b --output SEED --classes names.txt --no-draw SEED -1"
    )
    assert arguments["overrides"] == ["INPUT.X", "[1]", "SEED", "-1"]
    assert arguments["images"] == ["IMG_1.JPG", "b"]
    assert arguments["output"] == "SEED"
    assert arguments["classes"] == ["red cell", "b,c"]


def test_repeated_flags_accumulate():
    arguments = parse_command(
        "sweep --output out --labelled a --labelled b --target night=c --target d --teacher none "
        "--search lambda=1,2 --search SEED=0 --search lambda=2,3 --seeds 0 1 --seeds 2"
    )
    assert arguments == {
        "command": "sweep",
        "output": "out",
        "labelled": ["a", "b"],
        "target": ["night=c", "d"],
        "teacher": "none",
        "search": {"lambda": [1, 2, 3], "SEED": [0]},
        "seeds": [0, 1, 2],
        "overrides": [],
    }


@pytest.mark.parametrize("flag", ["--model", "--teacher", "--steps", "--classes", "--output"])
def test_repeated_single_valued_flag_is_an_error(flag, capsys):
    with pytest.raises(SystemExit):
        parse_command(f"adapt {flag} 1 {flag} 2 --output out")
    assert f"argument {flag}: may be given only once" in capsys.readouterr().err


def test_continued_run_needs_no_target():
    assert "target" not in parse_command("adapt --model run --labelled a --output out")


@given(st.lists(st.sampled_from(["a", ",", "\\", "b c", ".txt", "."]), min_size=1).map("".join))
def test_formatted_class_names_are_parsed_unchanged(name):
    for class_names in ([name], [name, "car"], ["car", name]):
        tokens = ["evaluate", "labels", "--classes", format_class_names(class_names)]
        assert parse_command(shlex.join(tokens))["classes"] == class_names


def test_setup_error_is_one_message(model_flags):
    with pytest.raises(SystemExit, match=r"^error: .*\[red\]missing\.json"):
        main(["evaluate", *model_flags, "[red]missing.json"])


def test_class_names_are_printed_literally(model_flags, shapes, tmp_path, capsys):
    class_flags = ["--classes", "[bold]a[/],\x1b[2Jb,1e3"]
    output_flags = ["--output", str(tmp_path), "--no-draw"]
    main(["predict", *model_flags, *class_flags, shapes.test, *output_flags])
    output = capsys.readouterr().out
    assert all(name in output for name in ("[bold]a[/]", "\\x1b[2Jb", "1e3"))
    assert not (tmp_path / "pictures").exists()


def test_table_matches_json_result(model_flags, shapes, capsys):
    main(["evaluate", *model_flags, shapes.test, "--json"])
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    main(["evaluate", *model_flags, shapes.test])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["all", str(sum(result["objects"].values())), f"{result['bbox']['AP50']:.1f}"] in rows
