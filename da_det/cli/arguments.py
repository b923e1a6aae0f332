"""The arguments of `da-det`. Each is named as a parameter of the command's Python function.

Defaults belong to those functions, so a flag that is not given is not passed.
"""

import re
from argparse import SUPPRESS, Action, ArgumentError, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from da_det.cli.version import describe_installation
from da_det.errors import SetupError
from da_det.utils.class_flag import parse_class_names
from da_det.utils.safe_yaml import parse_yaml

_FLAGS_WITHOUT_VALUE = ("--json", "--no-draw")
_CONFIG_KEY = re.compile(
    r"[A-Z][A-Z_0-9]*(\.[A-Z_0-9]+)+|SEED|OUTPUT_DIR|VIS_PERIOD|CUDNN_BENCHMARK"
)
_DATASET_HELP = "an annotation file, a directory or a registered name"
_TARGET_HELP = "unlabelled images or videos, as PATH or NAME=PATH"


class _StoreOnce(Action):
    """Stores a value, and rejects a repeated flag, where argparse would drop the first value."""

    def __call__(self, parser: Any, namespace: Namespace, value: Any, flag: Any = None) -> None:
        if hasattr(namespace, self.dest):
            previous_value = getattr(namespace, self.dest)
            raise ArgumentError(self, f"may be given only once; got {previous_value} and {value}")
        setattr(namespace, self.dest, value)


class _MergeSearchValues(Action):
    """Collects `--search KEY=A,B` in a dict. The values of a repeated key are joined."""

    def __call__(self, parser: Any, namespace: Namespace, text: Any, flag: Any = None) -> None:
        key, _, values_text = text.partition("=")
        try:
            new_values = parse_yaml(f"[{values_text}]")
        except SetupError as error:
            raise ArgumentError(self, f"cannot read the values of {key}: {error}") from error
        values = vars(namespace).setdefault(self.dest, {}).setdefault(key, [])
        values.extend(value for value in new_values if value not in values)


class _PrintVersion(Action):
    def __call__(self, parser: Any, namespace: Namespace, value: Any, flag: Any = None) -> None:
        print(describe_installation())
        parser.exit()


def parse_arguments(tokens: Sequence[str]) -> dict[str, Any]:
    """Return "command", "json" if that flag is given, and the command's keyword arguments.

    Args:
        tokens: the command line without the program's name. Its `KEY VALUE` pairs are returned
            as "overrides".
    """
    parser = build_parser()
    other_tokens, overrides = _split_overrides(parser, tokens)
    namespace, unknown_tokens = parser.parse_known_args(other_tokens)
    if unknown_tokens:
        parser.error(
            f"unrecognized arguments: {' '.join(unknown_tokens)}. A flag takes one value, and may "
            "be repeated where its help says so. A config key is set by KEY VALUE, without a =."
        )
    arguments = vars(namespace)
    if arguments["command"] != "check":
        arguments["overrides"] = overrides
    elif overrides:
        parser.error(f"unrecognized arguments: {' '.join(overrides)}")
    return arguments


def _split_overrides(parser: ArgumentParser, tokens: Sequence[str]) -> tuple[list[str], list[str]]:
    """Separate each config key that is not a file name, and its value, from the other tokens."""
    other_tokens: list[str] = []
    overrides: list[str] = []
    remaining_tokens = iter(tokens)
    for token in remaining_tokens:
        previous = other_tokens[-1] if other_tokens else ""
        follows_flag = (
            previous.startswith("--")
            and "=" not in previous
            and previous not in _FLAGS_WITHOUT_VALUE
        )
        is_key = _CONFIG_KEY.fullmatch(token) and not Path(token).exists()
        if not is_key or (follows_flag and "." not in token):
            other_tokens.append(token)
            continue
        value = next(remaining_tokens, None)
        if value is None:
            parser.error(f"{token} is neither a file nor a config key with a value after it")
        overrides += [token, value]
    return other_tokens, overrides


def build_parser() -> ArgumentParser:
    """Build the parser of all commands."""
    parser = ArgumentParser(prog="da-det", description="Adapt a detector to a new domain.")
    parser.add_argument(
        "--version",
        action=_PrintVersion,
        nargs=0,
        default=SUPPRESS,
        help="print the versions and the device",
    )
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    commands = [
        ("survey", "rank targets by how much they need adaptation", _add_survey_arguments),
        ("adapt", "adapt a detector to unlabelled images", _add_adapt_arguments),
        ("sweep", "adapt with several settings, and keep the best", _add_sweep_arguments),
        ("compare", "decide which of two models is better", _add_compare_arguments),
        ("suggest", "choose the target images most worth labelling", _add_suggest_arguments),
        ("check", "read a dataset and report its content", _add_check_arguments),
        ("predict", "detect objects in images", _add_predict_arguments),
        ("evaluate", "score a model or predictions on labelled images", _add_evaluate_arguments),
        ("export", "write a model for its own library, or as ONNX", _add_export_arguments),
        ("demo", "train and adapt a small detector on generated images", _add_demo_arguments),
    ]
    for name, description, add_arguments in commands:
        command_parser = subparsers.add_parser(
            name, help=description, description=description, argument_default=SUPPRESS
        )
        command_parser.register("action", None, _StoreOnce)
        add_arguments(command_parser)
        command_parser.add_argument(
            "--json", action="store_true", help="print the result as one JSON object"
        )
    return parser


def _add_survey_arguments(parser: ArgumentParser) -> None:
    _add_dataset_flag(parser, "--target", _TARGET_HELP, required=True)
    _add_dataset_flag(parser, "--source", "labelled images of the model's training domain")
    _add_output_flag(parser, "for summary.json and report.html")
    _add_tile_flag(parser)
    _add_model_flags(parser)


def _add_adapt_arguments(parser: ArgumentParser) -> None:
    _add_dataset_flag(parser, "--target", f"{_TARGET_HELP}; default: those of --model RUN")
    _add_dataset_flag(parser, "--source", "labelled images of the model's training domain")
    _add_dataset_flag(parser, "--labelled", "labelled target images, to train and evaluate on")
    _add_output_flag(parser, "the same command resumes a run there")
    parser.add_argument(
        "--teacher",
        metavar="MODEL",
        help="a stronger model, a file of its predictions, foundation (default) or none",
    )
    parser.add_argument(
        "--steps", metavar="N", type=int, help="training steps (default: by the amount of data)"
    )
    parser.add_argument("--minutes", metavar="N", type=float, help="a time budget")
    parser.add_argument(
        "--devices", metavar="N", type=int, help="GPUs (default: all), or processes on a CPU"
    )
    _add_tile_flag(parser)
    _add_model_flags(parser)


def _add_sweep_arguments(parser: ArgumentParser) -> None:
    _add_adapt_arguments(parser)
    parser.add_argument(
        "--search",
        metavar="KEY=A,B,C",
        action=_MergeSearchValues,
        help="values of a config key, or of lambda (may be repeated; default: lambda and the "
        "learning rate)",
    )
    parser.add_argument(
        "--trials", metavar="N", type=int, help="the maximum number of settings (default: 12)"
    )
    parser.add_argument(
        "--seeds",
        metavar="N",
        type=int,
        nargs="+",
        action="extend",
        help="repeat each setting with these seeds",
    )


def _add_compare_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "before", help="a model directory, a checkpoint in one, or weights for --config"
    )
    parser.add_argument(
        "after", nargs="?", help="the same (default: BEFORE is a run, with its two models)"
    )
    _add_dataset_flag(parser, "--target", _TARGET_HELP)
    _add_dataset_flag(parser, "--source", "labelled images of the models' training domain")
    _add_dataset_flag(parser, "--labelled", "labelled target images, whose AP50 then decides")
    _add_output_flag(parser, "for summary.json and report.html")
    _add_tile_flag(parser)
    _add_config_flags(parser)


def _add_suggest_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--count", metavar="N", type=int, help="how many images (default: 20)")
    _add_dataset_flag(parser, "--target", "images to choose from; default: the run's targets")
    _add_output_flag(parser, "for labels.json and labels/")
    _add_tile_flag(parser)
    _add_model_flags(parser)


def _add_check_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", help=_DATASET_HELP)
    parser.add_argument(
        "--draw", metavar="DIR", help="draw some images with their boxes into this directory"
    )


def _add_predict_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("images", nargs="+", help="image files, videos, directories or datasets")
    _add_output_flag(parser, "for predictions.json and pictures/")
    parser.add_argument(
        "--threshold",
        type=float,
        help="the minimum score for all classes (default: the model's own thresholds)",
    )
    parser.add_argument(
        "--every", metavar="N", type=int, help="take one in N frames of a video (default: 1)"
    )
    parser.add_argument("--no-draw", dest="draw", action="store_false", help="write no pictures")
    _add_tile_flag(parser)
    _add_model_flags(parser)


def _add_evaluate_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", help=_DATASET_HELP)
    parser.add_argument(
        "--predictions", metavar="FILE", help="score these detections instead of a model"
    )
    parser.add_argument("--protocol", help="coco (default), coco_no_crowd or voc07")
    _add_tile_flag(parser)
    _add_model_flags(parser)


def _add_export_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--output", metavar="PATH", required=True, help="a directory, or a file that ends in .onnx"
    )
    parser.add_argument(
        "--format", choices=["detectron2", "onnx"], help="default: by the suffix of --output"
    )
    parser.add_argument(
        "--image", metavar="FILE", help="an image to verify ONNX on (default: a generated one)"
    )
    _add_model_flags(parser)


def _add_demo_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--output", metavar="DIR", help="default: output/demo")


def _add_dataset_flag(
    parser: ArgumentParser, flag: str, description: str, required: bool = False
) -> None:
    parser.add_argument(
        flag,
        metavar="DATASET",
        action="append",
        required=required,
        help=f"{description} (may be repeated)",
    )


def _add_output_flag(parser: ArgumentParser, description: str) -> None:
    parser.add_argument("--output", metavar="DIR", required=True, help=description)


def _add_tile_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--tile", metavar="PIXELS", type=int, help="cut large images into tiles (0: never)"
    )


def _add_model_flags(parser: ArgumentParser) -> None:
    group = _add_config_flags(parser)
    group.add_argument(
        "--model", metavar="RUN", help="a run directory, a checkpoint in one, or hf/OWNER/NAME"
    )
    group.add_argument("--weights", metavar="FILE", help="a checkpoint for --config")


def _add_config_flags(parser: ArgumentParser) -> Any:
    """Add the flags that apply to every model of a command, and return their group."""
    parser.epilog = "KEY VALUE pairs override the config, such as INPUT.MIN_SIZE_TEST 800."
    group = parser.add_argument_group("the model")
    group.add_argument(
        "--config", metavar="FILE", help="a YAML config, a LazyConfig, or a registered detector"
    )
    group.add_argument(
        "--classes",
        metavar="A,B,C",
        type=_parse_classes_flag,
        help="class names in the model's order (\\, is a comma in a name), or a file of them",
    )
    group.add_argument(
        "--import",
        dest="imports",
        metavar="MODULE",
        action="append",
        help="a module or .py file that registers components and config keys (may be repeated)",
    )
    return group


def _parse_classes_flag(text: str) -> list[str]:
    try:
        return parse_class_names(text)
    except (OSError, UnicodeError) as error:
        raise ArgumentTypeError(f"cannot read {text}: {error}") from error
