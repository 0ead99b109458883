"""The config classes, and the Python signatures that are generated from them."""

import pydoc

import pytest

import scanner
from scanner.checks.reference.config import FitOptions
from scanner.models.diffusion.config import DEFAULT_EPOCHS, DEFAULT_PRIOR_EPOCHS
from scanner.pipeline.config import FitConfig, NightlyConfig, ScanConfig, iter_options
from scanner.runs.state import RunSettings


@pytest.mark.parametrize(
    ("function_name", "config_type"),
    [("fit", FitConfig), ("scan", ScanConfig), ("nightly", NightlyConfig)],
)
def test_python_help_shows_each_keyword_and_its_description(function_name, config_type):
    help_text = " ".join(pydoc.plaintext.document(getattr(scanner, function_name)).split())
    assert "sample_rows: int | None = None" in help_text
    for config_field, option in iter_options(config_type):
        assert f"{config_field.name}: {option.help}." in help_text


def test_unknown_keyword_raises_type_error(tmp_path):
    with pytest.raises(TypeError, match="keep"):
        scanner.fit(tmp_path / "data", tmp_path / "out", keep="rank")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("precision", "float16"),
        ("sample_rows", 299),
        ("latent", "vae"),
        ("epochs", 0),
        ("device", "tpu"),
        ("workers", 0),
        ("sd_rows", -1),
        ("sd_rows", "some"),
        ("pictures", -1),
        ("pictures", 10_001),
        ("false_alarm_rate", 2),
        ("duplicate_threshold", 0.49),
        ("duplicate_threshold", 1.01),
        ("duplicate_threshold", float("nan")),
    ],
)
def test_invalid_value_is_refused_before_any_write(tmp_path, name, value):
    with pytest.raises(scanner.RefusedError, match=f"--{name.replace('_', '-')} must be"):
        scanner.scan(tmp_path / "data", tmp_path / "out", **{name: value})
    assert not (tmp_path / "out").exists()


def test_help_states_the_defaults_of_lower_layers():
    """The config module cannot import these values, because `--help` would become slow."""
    settings = RunSettings()
    expected_defaults = [
        ("sample_rows", FitOptions().apply_defaults(has_gpu=True).sample_rows),
        ("sample_rows", FitOptions().apply_defaults(has_gpu=False).sample_rows),
        ("epochs", DEFAULT_EPOCHS),
        ("epochs", DEFAULT_PRIOR_EPOCHS),
        ("sd_rows", settings.sd_row_limit),
        ("false_alarm_rate", settings.false_alarm_rate),
        ("duplicate_threshold", settings.duplicate_threshold),
        ("keep_nights", settings.max_snapshots),
    ]
    options = {config_field.name: option for config_field, option in iter_options(NightlyConfig)}
    for name, default in expected_defaults:
        assert str(default) in options[name].default_description.split()
