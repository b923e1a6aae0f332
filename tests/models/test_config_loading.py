import json

import pytest

from da_det import SetupError
from da_det.models.config_loading import load_config

EVAL_TAG = "!!python/object/apply:eval"


def load_text(directory, text, overrides=()):
    path = directory / "settings.yaml"
    path.write_text(text)
    return load_config(path, overrides)


def make_alias_bomb():
    """Return a list of 500 bytes that expands to 9 ** 10 values."""
    levels = ["&a0 [" + ",".join("1" * 9) + "]"]
    for level in range(1, 10):
        levels.append(f"&a{level} [" + ",".join([f"*a{level - 1}"] * 9) + "]")
    return f"[{', '.join(levels)}]"


def test_config_file_executes_no_code(tmp_path):
    with pytest.raises(SetupError, match="holds Python code"):
        load_text(tmp_path, f'SEED: {EVAL_TAG} ["len([1])"]')


def test_arithmetic_expression_is_evaluated(tmp_path):
    expression = f'{EVAL_TAG} ["[[x, x * 2**(1.0/2)] for x in [32, 64]]"]'
    cfg = load_text(tmp_path, f"MODEL: {{ANCHOR_GENERATOR: {{SIZES: {expression}}}}}")
    assert cfg.MODEL.ANCHOR_GENERATOR.SIZES == [[32, 32 * 2**0.5], [64, 64 * 2**0.5]]


@pytest.mark.parametrize("text", ["[[Van, car], [Misc, '']]", "[('Van', 'car'), ('Misc', '')]"])
def test_list_override_is_read_as_yaml_or_python(text):
    pairs = load_config("", ["DA.CLASS_MAP", text]).DA.CLASS_MAP
    assert list(map(tuple, pairs)) == [("Van", "car"), ("Misc", "")]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (make_alias_bomb(), "limit of 100,000 values"),
        ("[" * 500 + "]" * 500, "limit of 16 levels"),
        ("&a [*a]", "limit of 16 levels"),
        ("[[1, 2], [3]]", "MODEL.PIXEL_STD is a list nested 2 levels"),
        ("[{a: 1}]", "MODEL.PIXEL_STD is a list nested 2 levels"),
        (f"[{' ' * 1_000_000}]", "limit of 1,000,000 characters"),
        (f'{EVAL_TAG} ["{"[" * 9}1{" for x in [1,2,3,4,5,6]]" * 9}"]', "limit of 100,000 values"),
    ],
    ids=["aliases", "depth", "cycle", "nested_list", "nested_dict", "length", "comprehension"],
)
def test_value_over_a_limit_is_rejected(tmp_path, value, message):
    with pytest.raises(SetupError, match=message):
        load_text(tmp_path, f"MODEL:\n  PIXEL_STD: {value}")
    if value.startswith("["):
        with pytest.raises(SetupError, match=message):
            load_config("", ["MODEL.PIXEL_STD", value])


@pytest.mark.parametrize("stores_absolute_path", [False, True])
def test_copied_run_config_refers_to_the_copied_weights(tmp_path, stores_absolute_path):
    old_weights = tmp_path / "model.pth"
    copy_directory = tmp_path / "copy"
    copy_directory.mkdir()
    for path in (old_weights, copy_directory / "model.pth", copy_directory / "classes.txt"):
        path.touch()
    (copy_directory / "summary.json").write_text(json.dumps({"model": str(old_weights)}))
    text = f"MODEL: {{WEIGHTS: {old_weights if stores_absolute_path else 'model.pth'}}}"
    (copy_directory / "config.yaml").write_text(text)

    expected = str(copy_directory / "model.pth")
    assert expected == load_config(copy_directory / "config.yaml").MODEL.WEIGHTS
    assert expected == load_text(tmp_path, "_BASE_: copy/config.yaml").MODEL.WEIGHTS
    user_cfg = load_text(copy_directory, f"MODEL: {{WEIGHTS: {old_weights}}}")
    assert str(old_weights) == user_cfg.MODEL.WEIGHTS


def test_removed_key_still_loads(tmp_path):
    cfg = load_text(tmp_path, "SEED: 7\nDA: {DEPLOYMENT: [MODEL.DEVICE, cuda]}")
    assert cfg.SEED == 7
    assert not cfg.DA.get("DEPLOYMENT")
