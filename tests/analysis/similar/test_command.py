"""`shardscan similar`: nearest neighbors against brute force, and duplicates across two runs."""

import csv
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import scanner
from scanner.analysis.similar import cross_run, nearest
from scanner.analysis.similar.command import print_similar, similar
from scanner.checks.reference.store import Reference
from scanner.errors import RefusedError
from scanner.runs.loading import open_run
from tests.analysis.support import normalize_rows, run_cli_tracing_imports
from tests.edited_runs import copy_run_with_state
from tests.support import encode_image, make_image, make_rows, query_rows, write_shard

FORMULA_CAPTION = '=1+1, "quoted"'


@pytest.fixture(scope="module")
def combined_run(tmp_path_factory, reference):
    """One scan of two training shards, and a holdout shard with three duplicates of their rows."""
    directory = tmp_path_factory.mktemp("similar")
    train_rows = make_rows([*range(100), 3]).to_pylist()
    train_rows[1]["image"], train_rows[7]["caption"] = b"corrupt", FORMULA_CAPTION
    write_shard(directory / "data/a.parquet", pa.Table.from_pylist(train_rows[:60]))
    write_shard(directory / "data/b.parquet", pa.Table.from_pylist(train_rows[60:]))
    upscaled_image = make_image(50).resize([2 * length for length in make_image(50).size])
    holdout_rows = [
        {"id": "missing", "image": None},
        *make_rows(range(500, 520)).to_pylist(),
        {"id": "identical", "image": train_rows[3]["image"]},
        {"id": "reencoded", "image": encode_image(make_image(95), quality=90)},
        {"id": "upscaled", "image": encode_image(upscaled_image)},
    ]
    write_shard(directory / "data/holdout.parquet", pa.Table.from_pylist(holdout_rows))
    scanner.scan(directory / "data", directory / "run", reference=reference, device="cpu")
    return directory / "run"


@pytest.fixture(scope="module")
def train_run(combined_run):
    return copy_run_with_shards(combined_run, "train", slice(2))


@pytest.fixture(scope="module")
def holdout_run(combined_run):
    return copy_run_with_shards(combined_run, "holdout", slice(2, 3))


def copy_run_with_shards(run_directory, name, shard_slice):
    """Return a copy of the run whose manifest lists only the shards in `shard_slice`."""
    manifest = open_run(run_directory).read_manifest()[shard_slice]
    copy_directory = copy_run_with_state(
        run_directory,
        run_directory.parent / name,
        manifest="subset.parquet",
        statuses={"ok": sum(manifest["rows"].to_pylist())},
    )
    pq.write_table(manifest, copy_directory / "shards/subset.parquet")
    return copy_directory


def select_sorted_rows(table, *columns):
    return sorted(zip(*(table[column].to_pylist() for column in columns), strict=True))


@pytest.mark.parametrize("modality", ["image", "caption"])
def test_neighbors_match_brute_force(train_run, modality, monkeypatch):
    monkeypatch.setattr(nearest, "ROW_BATCH_SIZE", 16)
    sql = f"SELECT id, {modality}_embedding AS vector FROM embeddings WHERE vector IS NOT NULL"
    ids, whitened = zip(*query_rows(train_run, sql), strict=True)
    run, query_index = open_run(train_run), ids.index("id70")
    whitening = Reference.load(run.reference_directory).whitenings[modality]
    raw_embeddings = whitened @ np.linalg.inv(whitening.matrix) + whitening.mean

    def compute_query_cosines(vectors):
        unit_vectors = normalize_rows(vectors)
        return unit_vectors @ unit_vectors[query_index]

    raw_cosines = compute_query_cosines(raw_embeddings)
    options = {"limit": 20, "captions": modality == "caption"}
    neighbors = similar(train_run, id="id70", **options)
    assert np.allclose(neighbors["cosine"], -np.sort(-raw_cosines)[1:21], atol=1e-5)
    neighbor_indices = [ids.index(row_id) for row_id in neighbors["id"].to_pylist()]
    assert np.allclose(neighbors["cosine"], raw_cosines[neighbor_indices], atol=1e-5)
    assert similar(train_run, shard="b.parquet", row=10, **options) == neighbors

    queries = np.array([whitened[0], whitened[query_index]])
    whitened_neighbors = nearest.find_nearest_rows(run, modality, queries, 5)
    assert whitened_neighbors["query_index"].to_pylist() == [0] * 5 + [1] * 5
    expected = -np.sort(-compute_query_cosines(whitened))[:5]
    assert np.allclose(whitened_neighbors["cosine"][5:], expected, atol=1e-5)


def test_image_file_query_finds_its_row(train_run, tmp_path):
    image_path = tmp_path / "query.jpg"
    image_path.write_bytes(encode_image(make_image(80)))
    (neighbor,) = similar(train_run, image=image_path, limit=1).to_pylist()
    assert (neighbor["id"], neighbor["cosine"]) == ("id80", pytest.approx(1, abs=1e-4))


def test_text_query_cosine_equals_clip_score(train_run):
    sql = "SELECT caption, clip_score FROM scores WHERE id = 'id80'"
    ((caption, clip_score),) = query_rows(train_run, sql)
    neighbors = similar(train_run, text=caption, limit=999).to_pylist()
    cosines = {neighbor["id"]: neighbor["cosine"] for neighbor in neighbors}
    assert cosines["id80"] == pytest.approx(clip_score, abs=1e-4)
    assert "id1" not in cosines


@pytest.mark.slow
def test_row_query_loads_no_model_and_csv_escapes_formulas(train_run):
    stdout, imported_modules = run_cli_tracing_imports(
        "similar", train_run, "--id", "id5", "--limit", 200, "--format", "csv"
    )
    assert not imported_modules & {"torch", "ray"}
    captions = {row["id"]: row["caption"] for row in csv.DictReader(io.StringIO(stdout))}
    assert captions["id7"] == f"'{FORMULA_CAPTION}"


def test_shard_disambiguates_repeated_id(train_run):
    stream = io.StringIO()
    print_similar(train_run, "jsonl", stream, id="id3", shard="a.parquet", limit=1)
    neighbor = json.loads(stream.getvalue())
    assert (neighbor["shard"], neighbor["row"]) == ("b.parquet", 40)


@pytest.mark.parametrize(
    ("query_options", "message"),
    [
        ({}, "exactly one of"),
        ({"id": "id5", "text": "a"}, "exactly one of"),
        ({"id": "id5", "limit": 0}, "at least 1"),
        ({"id": "it's not"}, "No row"),
        ({"id": "id3"}, "--shard a.parquet --row 3\n  --shard b.parquet --row 40"),
        ({"id": "id1"}, "no usable image"),
        ({"text": " "}, "empty"),
        ({"image": __file__}, "not an image"),
        ({"image": "missing.jpg"}, "not found"),
    ],
)
def test_invalid_query_is_rejected(train_run, query_options, message):
    with pytest.raises(RefusedError, match=message):
        similar(train_run, **query_options)


@pytest.mark.parametrize("uses_small_batches", [False, True])
def test_cross_run_duplicates_are_symmetric(
    train_run, holdout_run, monkeypatch, uses_small_batches
):
    if uses_small_batches:
        monkeypatch.setattr(cross_run, "NEIGHBOR_COUNT", 1)
        monkeypatch.setattr(cross_run, "ROW_BATCH_SIZE", 50)
    pairs = similar(holdout_run, against=train_run)
    assert select_sorted_rows(pairs, "id", "other_id", "other_shard", "other_row", "identical") == [
        ("identical", "id3", "a.parquet", 3, True),
        ("identical", "id3", "b.parquet", 40, True),
        ("reencoded", "id95", "b.parquet", 35, False),
        ("upscaled", "id50", "a.parquet", 50, False),
    ]
    reversed_pairs = select_sorted_rows(similar(train_run, against=holdout_run), "other_id", "id")
    assert reversed_pairs == select_sorted_rows(pairs, "id", "other_id")
    closest_pairs = similar(holdout_run, against=train_run, limit=1)
    assert closest_pairs["id"].to_pylist() == ["identical", "reencoded", "upscaled"]
    assert len(similar(train_run, against=holdout_run, limit=1)) == 4
    equal_pairs = similar(holdout_run, against=train_run, duplicate_threshold=1)
    assert select_sorted_rows(equal_pairs, "id", "similarity") == [("identical", 1)] * 2


@pytest.mark.parametrize(
    ("stored_fields", "message"),
    [
        ({"duplicates": False}, "--no-duplicates"),
        ({"statuses": None}, "unfinished"),
        ({"recipe_version": 4}, "earlier release"),
        (
            {"reference": "other"},
            "data of .*edited into a new --out with --reference .*train/edited",
        ),
    ],
)
def test_incomparable_runs_are_rejected(train_run, holdout_run, tmp_path, stored_fields, message):
    with pytest.raises(RefusedError, match=message):
        similar(train_run, against=copy_run_with_state(holdout_run, tmp_path, **stored_fields))


def test_run_without_embeddings_supports_only_cross_run_search(train_run, holdout_run, tmp_path):
    run_directory = copy_run_with_state(holdout_run, tmp_path, embeddings=False)
    with pytest.raises(RefusedError, match="--no-embeddings"):
        similar(run_directory, id="identical")
    assert len(similar(run_directory, against=train_run)) == 4
