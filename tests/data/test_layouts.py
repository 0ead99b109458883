"""In every layout, and with corrupt inputs, each row is read once and scores the same."""

import json
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import scanner
from benchmarks.layouts import LAYOUTS, build_tar, write_files
from scanner.data.decoding.decoder import decode_image
from scanner.data.reader import ShardReader
from scanner.schema import Status
from tests.layouts import discover_dataset, read_dataset, strip_id
from tests.support import make_rows, query_rows, read_scores, run_cli, snapshot_files

ROWS = make_rows(range(200)).to_pylist()
INVALID_IMAGES = {
    "empty": b"",
    "not_an_image": b"<html>404</html>",
    "truncated": ROWS[0]["image"][:700],
}
UNREADABLE_SHARDS = {
    "empty.parquet": b"",
    "lfs.tar": b"version https://git-lfs.github.com/spec/v1\n",
    "truncated.parquet": b"PAR1" + bytes(50),
}


def write_random_dataset(directory, random, shard_count):
    """Return the expected rows, and the names of the unreadable shard_count."""
    expected, unreadable_names, start = [], set(), 0
    for index in range(shard_count):
        rows = [*map(dict, ROWS[start:][: random.randint(1, 9)])]
        start += len(rows)
        for row in rows[1:]:
            if random.random() < 0.2:
                row["image"] = random.choice([*INVALID_IMAGES.values()])
        files = LAYOUTS[random.choice([*LAYOUTS])](rows)
        if random.random() < 0.2:
            name = random.choice([*UNREADABLE_SHARDS])
            files[name] = UNREADABLE_SHARDS[name]
            unreadable_names.add(f"set [{index}] é/{name}")
        write_files(directory / f"set [{index}] é", files)
        expected += [(row["id"], row["image"], row["caption"]) for row in rows]
    return sorted(expected), unreadable_names


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.integers(0, 2**32), st.integers(1, 8))
def test_each_row_of_a_random_dataset_is_read_once(seed, shard_count):
    with tempfile.TemporaryDirectory() as directory:
        expected, unreadable_names = write_random_dataset(
            Path(directory), Random(seed), shard_count
        )
        dataset, rows = read_dataset(directory)
    assert sorted((strip_id(row.id), row.image, row.caption) for row in rows) == expected
    assert {*dataset.read_errors} == unreadable_names


@pytest.mark.parametrize("layout", LAYOUTS)
def test_reader_supports_random_access(tmp_path, layout):
    data = write_files(tmp_path / "data", LAYOUTS[layout](ROWS[:90]))
    (shard,) = discover_dataset(data, tmp_path / "out").shards
    all_rows, reader, random = read_dataset(data)[1], ShardReader(), Random(0)
    for sample_size in (1, 2, 40, 89, 7):
        rows = sorted(random.sample(range(90), sample_size))
        assert [*reader.read_rows(shard, rows, include_images=True)] == [
            all_rows[row] for row in rows
        ]
    (row_without_image,) = reader.read_rows(shard, [5], include_images=False)
    assert (row_without_image.caption, row_without_image.image) == (
        all_rows[5].caption,
        Status.MISSING,
    )


def test_scan_of_a_random_dataset_scores_each_row_once(tmp_path, reference):
    expected, unreadable_names = write_random_dataset(data := tmp_path / "data", Random(1), 24)
    run = data / "run"
    summary = scanner.scan(data, run, reference=reference)
    statuses = {image: status for status, image in INVALID_IMAGES.items()}
    expected_rows = [
        (name, statuses.get(image, "ok"), caption) for name, image, caption in expected
    ]
    actual_rows = query_rows(run, "SELECT id, status, caption FROM audit")
    assert sorted((strip_id(name), *rest) for name, *rest in actual_rows) == expected_rows
    assert {*summary.unreadable_shards} == unreadable_names != set()
    assert len({row[1] for row in expected_rows}) == 4

    index_files = snapshot_files(run / ".index")
    assert scanner.scan(data, run).scanned_rows == 0
    assert snapshot_files(run / ".index") == index_files != {}


@pytest.mark.slow
def test_every_layout_scores_the_same_and_modified_files_are_rescanned(tmp_path, reference):
    data, run = tmp_path / "data", tmp_path / "run"
    for name, layout in LAYOUTS.items():
        write_files(data / name, layout(ROWS[:6]))
    _, stderr = run_cli("scan", data, "--out", run, "--reference", reference, "--no-duplicates")
    assert "Columns of 2 shards: image = jpg, caption = txt, id = key." in stderr
    scores_by_id = defaultdict(Counter)
    for row in read_scores(run):
        scores = json.dumps(row | dict.fromkeys(["shard", "row", "id"]))
        scores_by_id[strip_id(row["id"])][scores] += 1
    assert [[*copies.values()] for copies in scores_by_id.values()] == [[len(LAYOUTS)]] * 6

    modified_files = [
        "folder/id0.txt",
        "csv/a b/id0.jpg",
        "paths/tables/pics/id0.jpg",
        "hub_paths/id0.jpg",
    ]
    write_files(data, dict.fromkeys(modified_files, "a modified file"))
    summary = scanner.scan(data, run)
    assert summary.scanned_rows == 6 * len(modified_files)
    assert summary.statuses["not_an_image"] == 3
    assert len([*(run / ".index").iterdir()]) == 7, "the directory's stale index is deleted"


@pytest.mark.slow
def test_tars_are_indexed_by_workers(tmp_path, reference, monkeypatch, capsys):
    monkeypatch.setattr("scanner.pipeline.stages.index.INDEX_TASK_BYTES", 1)
    driver_calls = []
    monkeypatch.setattr(
        "scanner.data.inspector.read_archive", lambda *args: driver_calls.append(args)
    )
    for index in range(3):
        write_files(tmp_path / f"data/{index}", LAYOUTS["webdataset"](ROWS[4 * index :][:4]))
    with pytest.raises(scanner.RefusedError, match="at least 300 rows, and DATA has 12"):
        scanner.fit(tmp_path / "data", tmp_path / "out")
    assert "Indexing: 3/3 archives" in capsys.readouterr().err
    assert not driver_calls
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_caption_only_dataset_gets_only_caption_checks(tmp_path, tiny_model):
    captions = [*make_rows(range(320))["caption"].to_pylist(), "", "x" * (2**20 + 1), "café"]
    encoded = [text.encode("latin-1") for text in captions]
    data = write_files(
        tmp_path / "data", {"a.parquet": {"url": ["memory://a/1.jpg"] * 323, "TEXT": encoded}}
    )
    summary = scanner.scan(data, tmp_path / "run", model=tiny_model)
    assert summary.statuses == {"ok": 323}
    assert all(reason.startswith("caption_") for reason in summary.reasons)
    assert sum(summary.reasons.values()) < 50
    sql = "SELECT count(image_norm), count(caption_norm), count(clip_score) FROM scores"
    assert query_rows(tmp_path / "run", sql) == [(0, 321, 0)]
    sql = "SELECT caption, reasons[1] FROM audit WHERE row >= 320 ORDER BY row"
    assert query_rows(tmp_path / "run", sql) == [
        ("", "caption_empty"),
        (None, "caption_too_long"),
        ("caf\\xe9", "caption_not_utf8"),
    ]


@pytest.mark.slow
def test_kept_columns_of_any_name_and_type_appear_in_scores(tmp_path, reference):
    # These could collide with internal names in the views and the duplicate search.
    colliding_names = [
        "rate",
        "found",
        "p_value",
        "reason",
        "start",
        "position",
        "f",
        'a "b"',
        "own__rate",
    ]
    first_shard = make_rows(range(2)).to_pydict() | {name: [7, 8] for name in colliding_names}
    first_shard |= {
        "Width": [1, 2],
        "score": [1, 2],
        "tags": [["a"], []],
        "meta": [{"lang": "en"}] * 2,
    }
    second_shard = make_rows(range(2, 4)).to_pydict() | {"SCORE": [0.5, None], "tags": pa.nulls(2)}
    record = json.dumps({"score": 3, "meta": {"lang": "fr"}})
    files = {
        "day=1%2F2/a.parquet": first_shard,
        "day=3/b.parquet": second_shard,
        "c.tar": build_tar({"k.jpg": ROWS[4]["image"], "k.json": record, "k.cls": "5\n"}),
        "d/metadata.csv": "file_name,score\nx.jpg,4\n",
        "d/x.jpg": ROWS[5]["image"],
    }
    data, run = write_files(tmp_path / "data", files), tmp_path / "run"
    keep = (
        "--keep",
        "score,day,meta.lang",
        "--keep",
        ",".join(["tags", "width", "cls", *colliding_names]),
    )
    stdout, stderr = run_cli("scan", data, "--out", run, "--reference", reference, *keep)
    assert "width is kept as source_width" in stderr
    assert "6 ok" in stdout
    sql = 'SELECT score, day, "meta.lang", tags, source_width, cls FROM audit ORDER BY shard, row'
    assert query_rows(run, sql) == [
        (3, None, "fr", None, None, "5"),
        (4, None, None, None, None, None),
        (1, "1/2", "en", ["a"], 1, None),
        (2, "1/2", "en", [], 2, None),
        (0.5, "3", None, None, None, None),
        (None, "3", None, None, None, None),
    ]
    sql = 'SELECT rate, "a ""b""", source_own__rate, reasons FROM audit WHERE id = \'id0\''
    assert query_rows(run, sql) == [(7, 7, 7, [])]
    assert scanner.scan(data, run).scanned_rows == 0, "the run stores --keep"
    with pytest.raises(scanner.RefusedError, match="--keep scor: no shard has that column"):
        scanner.scan(data, run, keep="scor")


@pytest.mark.slow
def test_shared_edge_cases_have_their_expected_outcomes(tmp_path, shared_data):
    source = shared_data / "coco-full/part-0.parquet"
    script = shared_data.parent / "make_awkward.py"
    subprocess.run([sys.executable, script, source, tmp_path], check=True)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    originals = pq.read_table(source)[:16].to_pylist()
    for layout, ids in manifest["layouts"].items():
        dataset, rows = read_dataset(tmp_path / "layouts" / layout)
        rows = rows[::-1] if layout == "folder_jsonl" else rows
        assert not dataset.read_errors
        assert [row.image for row in rows] == [row["image"] for row in originals]
        assert [row.caption.strip() for row in rows] == [r["caption"].strip() for r in originals]
        assert ids is None or [row.id for row in rows] == [*map(str, ids)]
    for name, outcome in manifest["broken"].items():
        try:
            dataset, rows = read_dataset(tmp_path / "broken" / name)
        except scanner.RefusedError:
            rows = []
        result = "refused" if not rows else "partial" if dataset.read_errors else "scanned"
        assert result == outcome["expect"], name
        assert result != "partial" or [*dataset.read_errors] == [outcome["bad_shard"]]
    cases = pq.read_table(tmp_path / "images.parquet", columns=["expect"])["expect"].to_pylist()
    for row, expected in zip(read_dataset(tmp_path / "images.parquet")[1], cases, strict=True):
        is_unusable = isinstance(row.image, Status) or isinstance(decode_image(row.image), Status)
        assert is_unusable == (expected == "error"), row.id
