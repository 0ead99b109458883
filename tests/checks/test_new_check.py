"""Adds one file to a temporary copy of the package, and runs the commands from that copy."""

import json
import re
import shutil
from pathlib import Path

import pyarrow as pa
import pytest

import scanner
from tests.checks import example_checks
from tests.checks.datasets import make_distinct_rows
from tests.support import (
    REPOSITORY_ROOT,
    encode_image,
    make_image,
    read_scores,
    run_cli,
    write_shard,
)

pytestmark = pytest.mark.slow

UNFITTED_WARNING = re.compile(r"Warning: .* so they are skipped: (.*)\. .* fit a new reference\.")
DESCRIPTIONS = {
    reason: description
    for check in example_checks.CHECKS
    for reason, description in check.reasons.items()
}


def copy_package(directory, method_source):
    """Copy `scanner` into `directory`, and add a module with `method_source` to its methods."""
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(scanner.__file__).parent, directory / "scanner", ignore=ignore)
    (directory / "scanner/checks/methods/example.py").write_text(method_source)
    return directory


def read_audit(package_root, run):
    """Return the rows of `audit` by id. `python -m` imports from the working directory."""
    stdout, _ = run_cli("query", run, "FROM audit", "--format", "jsonl", cwd=package_root)
    return {row["id"]: row for row in map(json.loads, stdout.splitlines())}


def assert_policy_fails_and_report_describes(package_root, run, reasons):
    policy_file = run.parent / "policy.yaml"
    policy_file.write_text(json.dumps({"set": {"reasons": dict.fromkeys(reasons, 0)}}))
    run_cli("report", run, "--policy", policy_file, cwd=package_root, expected_exit_code=1)
    report = json.loads((run / "report.json").read_text())
    failed_rules = {failure["rule"] for failure in report["verdict"]["failures"]}
    descriptions = {entry["reason"]: entry["meaning"] for entry in report["reasons"]}
    for reason in reasons:
        assert f"set.reasons.{reason}" in failed_rules
        assert descriptions[reason] == DESCRIPTIONS[reason]
        assert DESCRIPTIONS[reason] in (run / "report.html").read_text()


@pytest.fixture(scope="module")
def package_root(tmp_path_factory):
    source = Path(example_checks.__file__).read_text()
    return copy_package(tmp_path_factory.mktemp("package"), source)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Clean rows, one row without a caption, and one row for each new reason, which is its id."""
    cases = {
        "pair_portrait_panorama": ((30, 60), "a panorama on the street"),
        "image_very_wide": ((400, 400), "the old dog"),
        "caption_verbose": ((40, 40), "the cat sits near a small red table " * 20),
        "no_caption": ((40, 40), None),
    }
    rows = [
        {"id": row_id, "image": encode_image(make_image(seed).resize(size)), "caption": caption}
        for seed, (row_id, (size, caption)) in enumerate(cases.items(), 7000)
    ]
    table = pa.concat_tables([make_distinct_rows(range(8000, 8030)), pa.Table.from_pylist(rows)])
    return write_shard(tmp_path_factory.mktemp("data") / "a.parquet", table).parent


@pytest.fixture(scope="module")
def baseline_run(tmp_path_factory, data, reference):
    """A scan without the new checks."""
    run = tmp_path_factory.mktemp("baseline") / "run"
    scanner.scan(data, run, reference=reference)
    return run


def test_existing_reference_runs_the_rule_and_warns_about_the_others(
    tmp_path, package_root, data, reference, baseline_run
):
    run = tmp_path / "run"
    _, stderr = run_cli("scan", data, "--out", run, "--reference", reference, cwd=package_root)
    assert UNFITTED_WARNING.findall(stderr) == ["caption_length, never_fitted, width"]

    rows = read_audit(package_root, run)
    assert rows["pair_portrait_panorama"]["reasons"][0] == "pair_portrait_panorama"
    assert rows["pair_portrait_panorama"]["pair_aspect_ratio"] == 0.5
    assert {row["caption_length_ratio"] for row in rows.values()} == {None}
    assert_policy_fails_and_report_describes(package_root, run, ["pair_portrait_panorama"])

    scores = read_scores(run)
    (violation,) = (row for row in scores if row["id"] == "pair_portrait_panorama")
    violation["findings"].remove({"reason": violation["id"], "p_value": 0, "named": True})
    new_names = {column.name for check in example_checks.CHECKS for column in check.output_columns}
    other_scores = [{name: row[name] for name in row.keys() - new_names} for row in scores]
    assert other_scores == read_scores(baseline_run)


def test_new_reference_runs_every_check(tmp_path, package_root, data, reference_data, tiny_model):
    reference, run = tmp_path / "reference", tmp_path / "run"
    run_cli("fit", reference_data, "--out", reference, "--model", tiny_model, cwd=package_root)
    _, stderr = run_cli("scan", data, "--out", run, "--reference", reference, cwd=package_root)
    stdout, _ = run_cli("inspect", reference, "--format", "json", cwd=package_root)
    check_names = {check.name for check in example_checks.CHECKS}
    assert check_names & {*json.loads(stdout)["checks"]} == {"caption_length", "width"}
    assert UNFITTED_WARNING.findall(stderr) == []  # the test above matches this pattern

    rows = read_audit(package_root, run)
    for reason in DESCRIPTIONS:
        assert reason in rows[reason]["reasons"]
    assert rows["caption_verbose"]["caption_length_ratio"] > 10
    assert rows["no_caption"]["caption_length_ratio"] is None
    assert_policy_fails_and_report_describes(package_root, run, DESCRIPTIONS)


def test_new_columns_are_null_until_the_next_scan(tmp_path, package_root, reference):
    data, run = tmp_path / "data", tmp_path / "run"
    write_shard(data / "a.parquet", range(3))
    scanner.scan(data, run, reference=reference)
    assert [row["pair_aspect_ratio"] for row in read_audit(package_root, run).values()] == [
        None
    ] * 3

    write_shard(data / "b.parquet", range(3, 5))
    run_cli("scan", data, "--out", run, cwd=package_root)
    rows = read_audit(package_root, run)
    assert [bool(row["pair_aspect_ratio"]) for row in rows.values()] == [True] * 5


def test_check_column_is_renamed_if_a_kept_one_has_its_name(tmp_path, package_root, reference):
    rows = make_distinct_rows([0]).append_column("pair_aspect_ratio", pa.array(["source value"]))
    data, run = write_shard(tmp_path / "a.parquet", rows), tmp_path / "run"
    options = ("--reference", reference, "--keep", "pair_aspect_ratio")
    run_cli("scan", data, "--out", run, *options, cwd=package_root)
    row = read_audit(package_root, run)["id0"]
    assert row["pair_aspect_ratio"] == "source value"
    aspect_ratio = row["width"] / row["height"]
    assert row["shardscan_pair_aspect_ratio"] == pytest.approx(aspect_ratio, abs=1e-6)


def test_documented_example_flags_its_defect(tmp_path, reference):
    manual = (REPOSITORY_ROOT / "docs/checks.md").read_text()
    (source,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    package_root = copy_package(tmp_path, source)
    rows = make_distinct_rows([0, 1]).set_column(2, "caption", pa.array(["dog", "a red dog"]))
    data, run = write_shard(tmp_path / "a.parquet", rows), tmp_path / "run"
    options = ("--reference", reference, "--false-alarm-rate", 0)
    run_cli("scan", data, "--out", run, *options, cwd=package_root)
    audit = read_audit(package_root, run)
    assert {row_id: (row["reasons"], row["caption_words"]) for row_id, row in audit.items()} == {
        "id0": (["caption_one_word"], 1),
        "id1": ([], 3),
    }
