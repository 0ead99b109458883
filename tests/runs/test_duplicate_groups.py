"""The `duplicates` and `boilerplate` tables that complete scans produce."""

from itertools import pairwise
from random import Random

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import scanner
from benchmarks.duplicates import crop_randomly
from scanner.pipeline.context import PipelineContext
from tests.checks.duplicates.test_matching import PHOTOS
from tests.support import (
    encode_image,
    make_image,
    make_rows,
    query_rows,
    run_cli,
    write_shard,
)

GROUPS_SQL = "SELECT id, kept_id, reason FROM duplicates ORDER BY id"


def make_row(row_id, image, caption=None):
    image_bytes = image if isinstance(image, bytes) else encode_image(image, quality=95)
    caption = caption or f"the {row_id} sits on a table"
    return {"id": row_id, "image": image_bytes, "caption": caption}


def write_rows(path, *rows):
    return write_shard(path, pa.Table.from_pylist(list(rows)))


def record_worker_models(monkeypatch):
    """Return a list that receives the `model` argument of each `start_workers` call."""
    models, start_workers = [], PipelineContext.start_workers

    def record_model(context, dataset, model, row_count):
        models.append(model)
        return start_workers(context, dataset, model, row_count)

    monkeypatch.setattr(PipelineContext, "start_workers", record_model)
    return models


def test_groups_are_updated_when_shards_are_added_and_removed(
    tmp_path, reference, capsys, monkeypatch
):
    data, run = tmp_path / "data", tmp_path / "run"
    image = make_image(1000).resize((64, 64))
    unique_rows = [make_row(f"other{seed}", make_image(seed)) for seed in range(1001, 1007)]
    invalid_rows = [make_row(f"invalid{index}", b"<html>") for index in range(2)]
    duplicate_rows = [make_row("blank", image, " "), make_row("valid", image)]
    write_rows(data / "a.parquet", *duplicate_rows, *unique_rows, *invalid_rows)
    scanner.scan(data, run, reference=reference, false_alarm_rate=0)
    assert query_rows(run, GROUPS_SQL) == [
        ("blank", "valid", "duplicate_exact"),
        ("valid", "valid", None),
    ]
    assert "one row of each image is kept" in capsys.readouterr().err

    write_rows(data / "b.parquet", make_row("q93", encode_image(image, quality=93), "IMG_0001.jpg"))
    write_rows(data / "c.parquet", make_row("q94", encode_image(image, quality=94), "IMG_0002.jpg"))
    summary = scanner.scan(data, run)
    assert "duplicates of 2 rows" in capsys.readouterr().err
    sql = "SELECT id, reasons FROM audit WHERE id NOT LIKE 'invalid%' AND flagged ORDER BY id"
    assert query_rows(run, sql) == [
        ("blank", ["caption_empty", "duplicate_exact"]),
        ("q93", ["caption_file_name", "duplicate_near"]),
        ("q94", ["caption_file_name", "duplicate_near"]),
    ]
    assert summary.reasons == {"caption_file_name": 2, "image_not_an_image": 2, "caption_empty": 1}

    (data / "a.parquet").unlink()
    write_rows(data / "d.parquet", *unique_rows)
    scanner.scan(data, run)
    assert query_rows(run, GROUPS_SQL) == [("q93", "q93", None), ("q94", "q93", "duplicate_near")]

    (data / "b.parquet").unlink()
    worker_models = record_worker_models(monkeypatch)
    scanner.scan(data, run)
    assert worker_models == [None]
    assert query_rows(run, GROUPS_SQL) == []
    assert [len(list((run / name).iterdir())) for name in ("duplicates", "shards")] == [1, 1]


@pytest.mark.slow
def test_images_with_multiple_captions_are_grouped_but_not_flagged(tmp_path, reference):
    rows = [
        make_row(f"p{seed}-{index}", make_image(seed))
        for seed in range(1000, 1006)
        for index in range(3)
    ]
    data, run = (
        write_rows(tmp_path / "a.parquet", *rows, rows[0] | {"id": "repeat"}),
        tmp_path / "run",
    )
    _, stderr = run_cli("scan", data, "--out", run, "--reference", reference, "--no-embeddings")
    assert "several captions" in stderr
    sql = (
        "SELECT count(*), count(DISTINCT kept_id), list(id) FILTER (reason NOTNULL) FROM duplicates"
    )
    assert query_rows(run, sql) == [(19, 6, ["repeat"])]


def test_one_placeholder_image_with_many_captions_is_flagged(tmp_path, reference):
    copies = [make_row(f"copy{index}", make_image(1000)) for index in range(30)]
    unique_rows = [make_row(f"p{seed}", make_image(seed)) for seed in range(5)]
    data = write_rows(tmp_path / "a.parquet", *copies, *unique_rows)
    scanner.scan(data, tmp_path / "run", reference=reference)
    assert query_rows(tmp_path / "run", "SELECT count(reason) FROM duplicates") == [(29,)]


def test_boilerplate_is_counted_across_shards_and_excludes_labels(tmp_path, reference, capsys):
    data, run = tmp_path / "data", tmp_path / "run"
    sql = "SELECT count(*) FROM audit WHERE reasons[1] = 'caption_boilerplate'"
    captions = ["Click to enlarge", "click to enlarge "] * 2
    write_rows(
        data / "a.parquet", *(make_row(f"p{seed}", make_image(seed)) for seed in range(1000, 1010))
    )
    write_rows(
        data / "b.parquet",
        *(make_row("x", make_image(seed), caption) for seed, caption in enumerate(captions, 2000)),
    )
    scanner.scan(data, run, reference=reference)
    assert query_rows(run, sql) == [(0,)]

    write_rows(data / "c.parquet", make_row("x", make_image(3000), captions[0]))
    scanner.scan(data, run)
    assert query_rows(run, "FROM boilerplate") == [("click to enlarge", 5)]
    assert query_rows(run, sql) == [(5,)]

    (data / "a.parquet").unlink()
    scanner.scan(data, run)
    assert query_rows(run, sql) == [(0,)]
    assert "as labels are" in capsys.readouterr().err


def test_blended_frames_do_not_chain_and_the_threshold_applies_at_query_time(tmp_path, reference):
    photos = [photo.resize((96, 96)) for photo in PHOTOS]
    frames = [
        Image.blend(first, second, step / 20)
        for first, second in pairwise(photos)
        for step in range(20)
    ]
    rows = [make_row(str(index), frame) for index, frame in enumerate(frames)]
    data, run = write_rows(tmp_path / "a.parquet", *rows, rows[3]), tmp_path / "run"
    scanner.scan(data, run, reference=reference)
    pairs = query_rows(
        run, "SELECT id::INT, kept_id::INT, similarity FROM duplicates WHERE NOT kept"
    )
    assert len(pairs) > 20
    assert max(abs(index - kept_index) for index, kept_index, _ in pairs) < 20  # one blend
    assert min(similarity for *_, similarity in pairs) >= 0.8

    sql = "SELECT row, reason FROM duplicates WHERE NOT kept"
    assert 1 < len(scanner.query(run, sql, duplicate_threshold=0.95)) < len(pairs)
    exact_rows = scanner.query(run, sql, duplicate_threshold=1).to_pylist()
    assert exact_rows == [{"row": 40, "reason": "duplicate_exact"}]


def test_rows_unlike_the_reference_are_matched_by_their_pixels(tmp_path, reference):
    rng = np.random.default_rng(0)
    images = [Image.fromarray(rng.integers(0, 40, (48, 48, 3), np.uint8)) for _ in range(60)]
    images += [PHOTOS[0], crop_randomly(PHOTOS[0], Random(0))]
    rows = [make_row(str(index), image) for index, image in enumerate(images)]
    scanner.scan(write_rows(tmp_path / "a.parquet", *rows), tmp_path / "run", reference=reference)
    assert query_rows(tmp_path / "run", "SELECT row FROM duplicates ORDER BY row") == [(60,), (61,)]


def test_duplicate_detection_can_be_disabled(tmp_path, reference):
    data, run = write_shard(tmp_path / "a.parquet", make_rows([1, 1])), tmp_path / "run"
    summary = scanner.scan(data, run, reference=reference, duplicates=False)
    assert summary.reasons is None
    assert query_rows(run, "SELECT count(flagged) FROM audit") == [(2,)]
    assert query_rows(run, "FROM duplicates") == []
    with pytest.raises(scanner.RefusedError, match="does not detect duplicates"):
        scanner.scan(data, run, duplicates=True)
