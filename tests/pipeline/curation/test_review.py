"""`review`: its CSV, and the effect of its decisions."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import scanner
from scanner import RefusedError
from scanner.errors import DamagedRunError
from tests.analysis.support import read_gallery_contents, run_cli_in_process
from tests.pipeline.curation.support import ROWS
from tests.support import query_rows, snapshot_files, write_shard

FLAGS = {
    "id2001": ["image_not_an_image"],
    "=1+1": ["caption_empty"],
    "007": ["caption_empty"],
    "copy": ["caption_empty", "duplicate_exact"],
}


@pytest.fixture
def review(run, tmp_path):
    def review_text(text):
        (tmp_path / "review.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return scanner.review(run, tmp_path / "review.csv")

    return review_text


def read_flags(run, **thresholds):
    rows = scanner.query(run, "SELECT id, flagged, reasons FROM audit", **thresholds).to_pylist()
    assert all(row["flagged"] == bool(row["reasons"]) for row in rows)
    return {row["id"]: row["reasons"] for row in rows if row["flagged"]}


def omit(flags, *ids):
    return {row_id: reasons for row_id, reasons in flags.items() if row_id not in ids}


def test_decisions_overrule_flags_in_the_gate_and_the_export(run, review, tmp_path):
    assert read_flags(run) == FLAGS
    scanner.export(run, tmp_path / "before")
    summary = review("id,decision\n=1+1,keep\nid2010,drop\nid2011,drop\nid2012,\n")
    assert (summary.decisions, summary.dropped_rows) == ({"drop": 2, "keep": 1}, 2)
    expected = omit(FLAGS, "=1+1") | {"id2010": ["review_dropped"], "id2011": ["review_dropped"]}
    assert read_flags(run) == expected
    assert read_flags(run, ignore_reasons="review_dropped") == omit(FLAGS, "=1+1")

    (policy := tmp_path / "policy.yaml").write_text("set: {reasons: {review_dropped: 1%}}")
    report = scanner.report(run, policy=policy)
    assert report.totals.flagged == len(expected)
    assert "set.reasons.review_dropped" in [failure.rule for failure in report.verdict.failures]
    with pytest.raises(RefusedError, match="an earlier scan"):
        scanner.export(run, tmp_path / "before")
    scanner.export(run, tmp_path / "after", ignore_reasons="image_not_an_image")
    exported_ids = set(pq.read_table(tmp_path / "after")["id"].to_pylist())
    assert exported_ids == {row["id"] for row in ROWS} - omit(expected, "id2001").keys()

    review("id,decision\nid2010,clear\nid2011,keep\n")
    assert query_rows(run, "SELECT id, decision FROM reviews ORDER BY id") == [
        ("=1+1", "keep"),
        ("id2011", "keep"),
    ]
    assert len([*run.glob("reviews/*")]) == 1


@pytest.mark.parametrize(
    ("lines", "expected_original", "expected_copy"),
    [
        ("copy,drop", ["caption_empty"], [*FLAGS["copy"], "review_dropped"]),
        ("007,keep", None, FLAGS["copy"]),
        ("copy,drop\n007,keep", None, [*FLAGS["copy"], "review_dropped"]),
        ("copy,keep", ["caption_empty"], None),
        ("007,drop", ["caption_empty", "review_dropped"], [*FLAGS["copy"], "review_dropped"]),
    ],
)
def test_copy_and_original_have_separate_decisions(
    run, review, lines, expected_original, expected_copy
):
    review(f"id,decision\n{lines}")
    flags = read_flags(run)
    assert (flags.get("007"), flags.get("copy")) == (expected_original, expected_copy)


def test_decisions_and_a_saved_gallery_survive_resharding(data, run, review, tmp_path, capsys):
    review(
        "shard,row,decision\na.parquet,2,keep\na.parquet,10,drop\na.parquet,11,drop\na.parquet,1,drop"
    )
    night = scanner.nightly(data, run).night
    scanner.gallery(run, tmp_path / "page.html", where="id IN ('id2020', 'id2021')")
    rows = [
        row | {"id": row["id"] if index == 1 else f"new{index}"}
        for index, row in enumerate(ROWS[:40])
    ]
    rows[11]["caption"] = rows[21]["caption"] = "a corrected caption"
    write_shard(data / "a.parquet", pa.Table.from_pylist(rows[::-1]))
    summary = scanner.scan(data, run)
    assert summary.reasons["review_dropped"] == 1
    sql = "SELECT id, decision FROM reviews ORDER BY id"
    assert query_rows(run, sql) == [("id2001", "drop"), ("new10", "drop"), ("new2", "keep")]

    lines = [
        f"{row['shard']},{row['row']},{row['id']},drop,{row['contentKey']}"
        for row in read_gallery_contents(tmp_path / "page.html")["rows"]
    ]
    assert review("\n".join(["shard,row,id,decision,content_key", *lines])).decisions == {"drop": 1}
    assert "Skipping 1 line" in capsys.readouterr().err
    assert read_flags(run)["new20"] == ["review_dropped"]
    assert len(query_rows(night, sql)) == 4


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffID;Decision\r\n'=1+1;Keep\r\n;\r\nid2010;DROP\r\n",
        'My review\n\nnote\tdecision\tid\n"a, ""b""\nc"\tkeep\t=1+1\n\t drop \t id2010 \n',
        "=1+1, keep\nid2010, drop",
        "sep=,\nrow,shard,decision,\n2.0,a.parquet,keep,\n10,a.parquet,drop,\n10,a.parquet,drop,\n",
    ],
)
def test_file_as_people_save_it(run, tmp_path, text, capsys):
    (tmp_path / "review.csv").write_bytes(text.encode())
    assert run_cli_in_process("review", run, tmp_path / "review.csv") == 0
    assert "reviews keep 1 row of the run, and drop 1" in capsys.readouterr().out
    assert read_flags(run) == omit(FLAGS, "=1+1") | {"id2010": ["review_dropped"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a header"),
        ("name,decision\nid2010,drop", "needs a header"),
        ("id,decision\nid2010,", "marks no row"),
        ("id,decision\nid2010,drop".encode("utf-16"), "not UTF-8"),
        ("id,decision,decision\nid2010,drop,keep", "two columns named decision"),
        ('id,decision\nid2010,drop\n"id2011,drop\nid2012,drop', "not valid CSV after line 2"),
        ("id,decision\nid2010,drop\nid2011,maybe", "Line 3 .* 'maybe' instead of keep or drop"),
        ("id,decision\nid2010,drop\n7,drop", "Line 3 .* does not have. If a spreadsheet"),
        ("id,decision\nrepeated,drop", "which 2 rows have"),
        ("id,decision\nid2010,drop\nid2010,keep", "Line 3 .* says keep, and line 2 says drop"),
        ("shard,row,decision\na.parquet,1.000,drop", "digits only"),
        ("shard,row,decision\na.parquet,40,drop", "row 40 of 'a.parquet', which the run"),
        ("shard,row,id,decision\na.parquet,10,id2011,drop", "with the id 'id2011', which the run"),
    ],
)
def test_invalid_file_stores_nothing(run, review, text, message):
    expected_files = snapshot_files(run)
    with pytest.raises(RefusedError, match=message):
        review(text)
    assert snapshot_files(run) == expected_files


def test_lost_decisions_are_reported_and_can_be_stored_again(data, run, review):
    review("id2010,drop")
    next(run.glob("reviews/*")).unlink()
    for command in (lambda: read_flags(run), lambda: scanner.scan(data, run)):
        with pytest.raises(DamagedRunError, match="pass each CSV to `shardscan review` again"):
            command()
    review("id2010,drop")
    assert read_flags(run)["id2010"] == ["review_dropped"]


def test_scan_stores_ignored_reasons(data, run):
    with pytest.raises(RefusedError, match="Did you mean caption_empty"):
        scanner.scan(data, run, ignore_reasons="caption_emty")
    run_cli_in_process(
        "scan", data, "--out", run, "--ignore-reason", "caption_empty,duplicate_exact"
    )
    assert scanner.scan(data, run).reasons == {"image_not_an_image": 1}
    assert read_flags(run) == {"id2001": FLAGS["id2001"]}
    assert query_rows(run, "SELECT count(*), count(reason) FROM duplicates") == [(2, 0)]
    assert read_flags(run, ignore_reasons="none") == FLAGS
    assert read_flags(run, ignore_reasons=["image_not_an_image"]) == omit(FLAGS, "id2001")
