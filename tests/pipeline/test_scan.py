"""The output of a scan, compared with open_clip and the paper's formulas."""

import io
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import scanner
from tests.support import (
    encode_image,
    make_image,
    make_rows,
    query_rows,
    read_scores,
    run_cli,
    write_shard,
    write_shards,
)


def compute_open_clip_embeddings(model_directory, table):
    import open_clip
    import torch

    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{model_directory}")
    pixels = [transform(Image.open(io.BytesIO(content))) for content in table["image"].to_pylist()]
    with torch.inference_mode():
        images = model.eval().encode_image(torch.stack(pixels))
        captions = model.encode_text(open_clip.tokenize(table["caption"].to_pylist()))
    return {"image": images.double().numpy(), "caption": captions.double().numpy()}


@pytest.mark.slow
def test_scan_without_reference_fits_one_and_matches_paper_formulas(
    tmp_path, tiny_model, reference_data, hooks
):
    stdout, stderr = run_cli("scan", reference_data, "--out", tmp_path, "--model", tiny_model)
    assert "320 rows from 2 shards: 320 ok" in stdout
    assert "shardscan query" in stdout
    assert "Model: tiny" in stderr
    assert "320/320 rows" in stderr
    assert "rows/s, 00:00 left" in stderr
    assert "\r" not in stderr
    assert len(hooks.get_decoder_pids()) == 2 * 320, "once for the fit and scores, once corrupted"
    assert not (tmp_path / "sample").exists()

    source = pq.read_table(reference_data)
    table = scanner.query(tmp_path, "FROM scores JOIN embeddings USING (shard, row) ORDER BY 1, 2")
    assert table["row"].to_pylist() == [*range(200), *range(120)]
    assert table["caption"].to_pylist() == source["caption"].to_pylist()
    sizes = list(zip(table["width"].to_pylist(), table["height"].to_pylist(), strict=True))
    assert sizes == [make_image(seed).size for seed in range(320)]
    raw_embeddings = compute_open_clip_embeddings(tiny_model, source)
    for modality, embeddings in raw_embeddings.items():
        centered = embeddings - embeddings.mean(axis=0)
        precision_matrix = np.linalg.inv(np.cov(embeddings.T))
        squared_norms = np.einsum("nd,de,ne->n", centered, precision_matrix, centered)
        log_likelihoods = -(16 * math.log(2 * math.pi) + squared_norms) / 2
        np.testing.assert_allclose(table[f"{modality}_norm"], np.sqrt(squared_norms), rtol=1e-3)
        np.testing.assert_allclose(table[f"{modality}_loglik"], log_likelihoods, rtol=1e-3)
        whitened = np.array(table[f"{modality}_embedding"].to_pylist())
        np.testing.assert_allclose(np.cov(whitened.T), np.eye(16), atol=1e-3)
    images, captions = (
        embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
        for embeddings in raw_embeddings.values()
    )
    np.testing.assert_allclose(table["clip_score"], (images * captions).sum(axis=1), atol=1e-5)


@pytest.mark.slow
def test_sampled_rows_are_decoded_once_and_score_like_other_rows(tmp_path, tiny_model, hooks):
    data = write_shards(tmp_path / "data", [500, 3, 400])
    fitting_run, reusing_run = tmp_path / "fitting", tmp_path / "reusing"
    scanner.scan(data, fitting_run, model=tiny_model, sample_rows=300, embeddings=False)
    assert len(hooks.get_decoder_pids()) == 903 + 300
    scanner.scan(data, reusing_run, reference=fitting_run / "reference")
    assert read_scores(fitting_run) == read_scores(reusing_run)
    assert not (fitting_run / "embeddings").exists()


def test_invalid_rows_get_a_status_and_do_not_affect_other_rows(tmp_path, reference):
    valid_rows = make_rows(range(8)).to_pylist()
    image_bytes = encode_image(make_image(1).resize((300, 300)))
    images_by_status = {
        "missing": None,
        "empty": b"",
        "not_an_image": b"<html>404</html>",
        "truncated": image_bytes[: len(image_bytes) // 2],
    }
    edge_case_captions = {"null": None, "blank": " \n", "long": "word " * 50_000, "nul": "a\x00b"}
    mixed_rows = [
        *valid_rows[:4],
        *(
            {"id": status, "image": image, "caption": "a cat"}
            for status, image in images_by_status.items()
        ),
        *(
            {"id": name, "image": image_bytes, "caption": caption}
            for name, caption in edge_case_captions.items()
        ),
        {"id": "all_null", "image": None, "caption": None},
        *valid_rows[4:],
    ]
    write_shard(tmp_path / "data/mixed.parquet", pa.Table.from_pylist(mixed_rows))
    write_shard(tmp_path / "data/clean.parquet", range(8))

    summary = scanner.scan(tmp_path / "data", tmp_path / "run", reference=reference)

    assert summary.statuses == {"ok": 20} | dict.fromkeys(images_by_status, 1) | {"missing": 2}
    scores = read_scores(tmp_path / "run")
    clean_rows, rows_by_id = scores[:8], {row["id"]: row for row in scores[8:]}
    for row in clean_rows:
        assert rows_by_id[row["id"]] | {"shard": "", "row": 0} == row | {"shard": "", "row": 0}
    assert rows_by_id["all_null"]["ood_score"] is rows_by_id["all_null"]["ood_p_value"] is None
    image_columns = ("image_norm", "image_loglik", "clip_score", "width")
    for status in images_by_status:
        row = rows_by_id[status]
        assert row["status"] == status
        assert {row[name] for name in image_columns} == {None}
        assert row["caption_norm"] > 0
    for name, caption in edge_case_captions.items():
        assert rows_by_id[name]["caption"] == caption
        assert rows_by_id[name]["image_norm"] > 0
        assert (rows_by_id[name]["caption_norm"] is None) == (name in ("null", "blank"))


def test_dataset_without_captions_is_scored_with_a_warning(tmp_path, tiny_model, capsys):
    write_shard(tmp_path / "x.parquet", make_rows(range(300)).select(["image"]))
    scanner.scan(tmp_path / "x.parquet", tmp_path / "run", model=tiny_model)
    assert "Found no captions in 1 shard" in capsys.readouterr().err
    sql = "SELECT count(image_norm), count(caption_norm), count(clip_score), min(id) FROM scores"
    assert query_rows(tmp_path / "run", sql) == [(300, 0, 0, "x.parquet:0")]


@pytest.mark.slow
def test_corrupt_shards_are_reported_and_other_rows_are_scored(tmp_path, reference):
    data, run = write_shards(tmp_path / "data", [20, 20, 0]), tmp_path / "run"
    content = (data / "b.parquet").read_bytes()
    (data / "b.parquet").write_bytes(content[: len(content) // 2])
    corrupt_shard = write_shard(data / "d.parquet", range(150))
    page_offset = pq.read_metadata(corrupt_shard).row_group(1).column(1).dictionary_page_offset
    with corrupt_shard.open("r+b") as file:
        file.seek(page_offset)
        file.write(b"\xff" * 64)

    stdout, _ = run_cli("scan", data, "--out", run, "--reference", reference, expected_exit_code=3)

    assert "2 shards could not be read" in stdout
    assert "b.parquet: the file is truncated" in stdout
    assert query_rows(run, "SELECT shard, status = 'ok', rows, scored_rows FROM shards") == [
        ("a.parquet", True, 20, 20),
        ("b.parquet", False, None, 0),
        ("c.parquet", True, 0, 0),
        ("d.parquet", False, 150, 150),
    ]
    sql = "SELECT min(row), max(row), count(*) FROM scores WHERE status = 'unreadable'"
    assert query_rows(run, sql) == [(50, 99, 50)]
    run_cli("query", run, "FROM shards")
    run_cli("scan", data, "--out", run, expected_exit_code=3)
    assert query_rows(run, "SELECT count(*) FROM scores") == [(170,)]


def test_refused_fit_does_not_constrain_the_next_scan(tmp_path, tiny_model, reference):
    write_shard(tmp_path / "data/a.parquet", pa.table({"image": [b"photos/1.jpg"] * 300}))
    with pytest.raises(scanner.RefusedError, match="300 not_an_image"):
        scanner.scan(tmp_path / "data", tmp_path / "run", model=tiny_model)
    summary = scanner.scan(tmp_path / "data", tmp_path / "run", reference=reference)
    assert summary.statuses == {"not_an_image": 300}
