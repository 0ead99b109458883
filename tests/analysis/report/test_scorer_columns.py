"""The views, the report and the gate of runs with scorer columns, on synthetic score parts."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import scanner
from benchmarks.synthetic_run import write_run
from scanner.checks.columns import OUTPUT_COLUMNS
from scanner.runs.state import StoredColumn
from scanner.schema import FINDINGS, POORLY_RECONSTRUCTED, RECONSTRUCTIONS
from tests.edited_runs import update_run_state
from tests.support import make_rows, query_rows, write_shard

STORED_COLUMNS = [column.model_dump() for column in StoredColumn.from_schema(OUTPUT_COLUMNS)]


def write_columns(run_directory, row_count, *, has_scorers=True, **columns):
    """Write a one-shard run with `columns`, whose other output columns are NULL or absent."""
    run = write_run(run_directory, 1, row_count)
    (path,) = run_directory.glob("scores/*")
    table = pq.read_table(path)
    arrays = dict(zip(table.column_names, table.columns, strict=True))
    if has_scorers:
        arrays |= {field.name: pa.nulls(row_count, field.type) for field in OUTPUT_COLUMNS}
        update_run_state(run_directory, output_columns=STORED_COLUMNS)
    pq.write_table(pa.table(arrays | columns), path)
    return run


def build_findings(p_values_by_reason):
    """Return `findings` from one p-value per row and reason."""
    rows = [
        [
            {"reason": reason, "p_value": p_value, "named": True}
            for reason, p_value in zip(p_values_by_reason, p_values, strict=True)
        ]
        for p_values in zip(*p_values_by_reason.values(), strict=True)
    ]
    return pa.array(rows, FINDINGS)


def read_report(run_directory):
    scanner.report(run_directory, quiet=True)
    return json.loads((run_directory / "report.json").read_text())


def test_view_does_not_open_every_part(tmp_path):
    write_run(tmp_path, 3, 5, with_output_columns=True)
    for path in tmp_path.glob("scores/*"):
        if pq.read_table(path)["shard"][0].as_py() != "00000.parquet":
            path.write_bytes(b"")
    assert "language" in scanner.query(tmp_path, "FROM scores LIMIT 0").column_names


def test_kept_column_of_an_old_run_keeps_its_name(tmp_path):
    write_columns(tmp_path, 1, has_scorers=False, Language=["kept"], shardscan_language=[1])
    update_run_state(
        tmp_path, recipe_version=4, choices={"keep": ["Language", "shardscan_language"]}
    )
    sql = "SELECT language, shardscan_language, shardscan_shardscan_language FROM audit"
    assert query_rows(tmp_path, sql) == [("kept", 1, None)]
    assert read_report(tmp_path)["composition"] == []


@pytest.mark.slow
def test_kept_columns_of_a_new_run_keep_their_names(tmp_path, reference):
    rows = make_rows([0]).set_column(2, "caption", [["A brown dog is running across the field."]])
    rows = rows.append_column("language", [["kept"]]).append_column("nsfw_score", [["UNLIKELY"]])
    data, run = write_shard(tmp_path / "a.parquet", rows), tmp_path / "run"
    scanner.scan(data, run, reference=reference, keep=["language", "nsfw_score"], workers=1)
    sql = "SELECT language, shardscan_language, nsfw_score, shardscan_nsfw_score >= 0 FROM audit"
    assert query_rows(run, sql) == [("kept", "en", "UNLIKELY", True)]
    contents = read_report(run)
    assert {"attribute": "language", "value": "en", "rows": 1} in contents["composition"]
    assert "shardscan_nsfw_score" in {entry["score"] for entry in contents["distributions"]}


def test_reason_from_two_denoisers_is_listed_once(tmp_path):
    run = write_columns(tmp_path, 2, findings=build_findings({POORLY_RECONSTRUCTED: [0.01, 0.4]}))
    columns = [["00000.parquet"] * 2, [0, 1], [0.1, 0.1], [0.01, 0.01]]
    (run.reconstructions_directory / "sd").write_table(pa.table(columns, schema=RECONSTRUCTIONS))
    key = run.state.compute_reconstruction_key(run.state.progress.manifest_name)
    update_run_state(tmp_path, sd_files=["sd"], reconstructed=key)
    assert query_rows(tmp_path, "SELECT reasons FROM audit") == [([POORLY_RECONSTRUCTED],)] * 2


def test_report_has_the_composition_and_the_probabilities(tmp_path):
    write_columns(
        tmp_path,
        4,
        content_type=["photo", "logo", "photo", None],
        language=["de", "en", None, "en"],
        generated_probability=[0.9, 0.1, 0.1, None],
    )
    contents = read_report(tmp_path)
    assert [tuple(entry.values()) for entry in contents["composition"]] == [
        ("content_type", "photo", 2),
        ("content_type", "logo", 1),
        ("generated", "unlikely", 2),
        ("generated", "likely", 1),
        ("language", "en", 2),
        ("language", "de", 1),
    ]
    distributions = {entry["score"]: entry["rows"] for entry in contents["distributions"]}
    assert np.nonzero(distributions["generated_probability"])[0].tolist() == [1, 17]
    assert "blur_probability" not in distributions


def test_false_alarms_of_scorers_and_labels_are_expected(tmp_path):
    """Two kinds of check share the rate, and the label check has all of it."""
    reasons = ["image_strange", "image_blurred", "pair_wrong_label"]
    p_values = np.linspace(0, 1, 10_000)
    columns = [np.roll(p_values, 3000 * i) / alpha for i, alpha in enumerate([0.7, 0.3, 1])]
    findings = build_findings(dict(zip(reasons, columns, strict=True)))
    write_columns(
        tmp_path, 10_000, findings=findings, ood_p_value=p_values, label_error_probability=p_values
    )
    contents = read_report(tmp_path)
    assert contents["totals"]["expected"] == pytest.approx(contents["totals"]["flagged"], abs=2)
    for entry in contents["reasons"]:
        assert entry["expected"] == pytest.approx(entry["rows"], abs=2)


def test_extra_false_alarms_raise_the_default_limit_on_flagged_rows(tmp_path):
    reasons = ["image_strange", "image_blurred", "image_watermarked", "pair_wrong_label"]
    columns = [np.roll(np.linspace(0, 0.7, 2000), 100 * index) for index in range(4)]
    write_columns(tmp_path, 2000, findings=build_findings(dict(zip(reasons, columns, strict=True))))
    contents = read_report(tmp_path)
    assert contents["totals"]["flagged"] > 0.11 * 2000
    assert (contents["passed"], contents["verdict"]["allowances"]) == (True, {"flagged": 0.06})


def test_email_addresses_and_phone_numbers_are_masked(tmp_path):
    captions = ["Mail jane.doe@shop.org or call +1 415 555 2671", "x " * 494 + "jane.doe@shop.org"]
    findings = build_findings({"caption_pii": [0, 0], "image_strange": [0.01, 0.01]})
    write_columns(tmp_path, 2, caption=captions, findings=findings)
    assert "Mail *** or call ***" in {row["caption"] for row in read_report(tmp_path)["examples"]}
    for file_name in ("report.html", "report.json"):
        text = (tmp_path / file_name).read_text()
        assert "jane" not in text
        assert "555 2671" not in text
