"""Custom defects, which `--fault` adds to the direction checks."""

import pyarrow as pa
import pytest
from PIL import ImageOps

import scanner
from tests.checks.datasets import make_distinct_rows
from tests.support import encode_image, make_image, query_rows, run_cli, write_shard


def make_tinted_rows(seeds):
    images = [ImageOps.colorize(make_image(seed).convert("L"), "black", "lime") for seed in seeds]
    return make_distinct_rows(seeds).set_column(1, "image", pa.array(map(encode_image, images)))


@pytest.mark.slow
def test_custom_defect_is_fitted_from_examples(tmp_path, tiny_model, reference_data):
    examples = write_shard(tmp_path / "examples.parquet", make_tinted_rows(range(5000, 5040)))
    fit_arguments = ("fit", reference_data, "--out", tmp_path / "reference", "--model", tiny_model)
    run_cli(*fit_arguments, "--fault", f"Night-vision={examples}")
    data = write_shard(tmp_path / "data.parquet", make_tinted_rows(range(6000, 6030)))
    scanner.scan(data, tmp_path / "run", reference=tmp_path / "reference")
    sql = "SELECT count(*) FILTER (flagged), mode(reasons[1]) FROM audit"
    assert query_rows(tmp_path / "run", sql) == [(30, "image_night_vision")]
    assert "a reference never changes" in run_cli(*fit_arguments, expected_exit_code=2)[1]


def test_invalid_fault_options_are_refused_before_any_work(
    tmp_path, tiny_model, reference_data, reference
):
    small_shard, run = write_shard(tmp_path / "small.parquet", range(3)), tmp_path / "run"
    for faults, message in (
        ({"it's": small_shard}, "letters, digits and underscores"),
        ({"a": small_shard, "image_a": small_shard}, "both named image_a"),
        ({"a": small_shard}, "needs at least 10 examples"),
        ({"a": tmp_path / "missing"}, "does not exist"),
    ):
        with pytest.raises(scanner.RefusedError, match=message):
            scanner.scan(reference_data, run, model=tiny_model, faults=faults)
    with pytest.raises(scanner.RefusedError, match="--fault is for fitting"):
        scanner.scan(reference_data, run, reference=reference, faults={"a": small_shard})
    with pytest.raises(scanner.RefusedError, match="too few to fit one"):
        scanner.scan(small_shard, run, faults={"a": small_shard})
    _, stderr = run_cli(
        "fit", small_shard, "--out", tmp_path, "--fault", small_shard, expected_exit_code=2
    )
    assert "NAME=DATA" in stderr
    assert not run.exists()
