"""`cluster` against a direct computation of SemDeDup's definition."""

import numpy as np
import pytest

import scanner
from benchmarks.curation import write_run_with_embeddings
from scanner import RefusedError
from scanner.checks.duplicates.quantizer import Quantizer
from scanner.checks.reference.store import Reference
from scanner.storage.location import Location
from tests.analysis.support import normalize_rows, run_cli_in_process
from tests.pipeline.curation.support import (
    interrupt_after_first_task,
    read_column,
    read_raw_embeddings,
)
from tests.support import query_rows, snapshot_files, write_shard


def assert_columns_match_definition(run):
    (path,) = run.glob("heads/*")
    axes = Reference.load(Location.parse(run / "reference")).whitenings["image"].principal_axes
    centroids = Quantizer.from_bytes(path.read_bytes()).cell_centroids_CD @ axes.T
    vectors = normalize_rows(read_raw_embeddings(run)[1])
    cluster_ids, flagged = read_column(run, "cluster_id"), read_column(run, "flagged")
    cosines = np.vecdot(vectors, centroids[cluster_ids])
    np.testing.assert_allclose(cosines, (vectors @ centroids.T).max(1), atol=1e-5)
    similarities, compared_count = read_column(run, "nearest_similarity"), 0
    for cluster_id in set(cluster_ids):
        (members,) = (cluster_ids == cluster_id).nonzero()
        members = members[np.lexsort([cosines[members].round(9), flagged[members]])]
        expected = np.triu(vectors[members] @ vectors[members].T, 1).max(0)
        # Rounding decides the order of tied rows, such as the two whose mean is the centroid.
        keys = cosines[members] + flagged[members]
        is_unique = (np.abs(keys - keys[:, None]) < 1e-6).sum(1) == 1
        np.testing.assert_allclose(similarities[members][is_unique], expected[is_unique], atol=1e-4)
        assert similarities[members].min() == 0
        compared_count += is_unique.sum()
    assert compared_count > 0.9 * len(vectors)


@pytest.mark.parametrize("cluster_count", [4, 600])
def test_interrupted_command_resumes_across_segments(tmp_path, monkeypatch, cluster_count):
    write_run_with_embeddings(run := tmp_path / "run", 3, 1_000)
    monkeypatch.setattr("scanner.pipeline.curation.embeddings.TASK_ROWS", 1_000)
    with monkeypatch.context() as patches:
        interrupt_after_first_task(patches, "Comparing rows")
        with pytest.raises(KeyboardInterrupt):
            scanner.cluster(run, clusters=cluster_count)
    assert "cluster_id" not in scanner.query(run, "FROM scores").column_names
    work_files = snapshot_files(run, "clustering/*")
    with monkeypatch.context() as patches:
        patches.setattr("scanner.pipeline.curation.cluster_stage.delete_directory", lambda _: None)
        summary = scanner.cluster(run, clusters=cluster_count)
    assert work_files.items() < snapshot_files(run, "clustering/*").items()
    assert 0.98 * cluster_count <= summary.clusters <= cluster_count
    assert (
        summary.redundant_rows[0.95] == (read_column(run, "nearest_similarity") >= 0.95).sum() > 0
    )
    assert_columns_match_definition(run)


def test_scans_keep_the_columns_current(data, run, capsys):
    assert run_cli_in_process("cluster", run) == 0
    assert "69 images in 8 clusters" in capsys.readouterr().out
    assert_columns_match_definition(run)
    assert query_rows(run, "SELECT row FROM scores WHERE cluster_id IS NULL") == [(1,)]
    assert not (run / "clustering").exists()
    files, centroid_files = snapshot_files(run, "columns/*"), snapshot_files(run, "heads/*")
    scanner.scan(data, run)
    assert snapshot_files(run, "columns/*") == files

    # The copy has the only 1. Without the row that it repeats, it must not be dropped.
    sql = "SELECT id FROM scores WHERE nearest_similarity = 1"
    assert query_rows(run, sql) == [("copy",)]
    write_shard(data / "a.parquet", range(3000, 3020))
    scanner.scan(data, run)
    assert query_rows(run, sql) == []
    assert snapshot_files(run, "heads/*") == centroid_files
    assert_columns_match_definition(run)

    write_shard(data / "c.parquet", range(4000, 4240))
    scanner.scan(data, run)
    assert "Training new centroids" in capsys.readouterr().err
    assert len(set(read_column(run, "cluster_id"))) == 17

    scanner.cluster(run, remove=True)
    assert "cluster_id" not in scanner.query(run, "FROM scores").column_names
    assert not [*run.glob("columns"), *run.glob("heads")]


def test_report_shows_the_largest_clusters(run):
    scanner.cluster(run, clusters=20)
    summary = scanner.report(run)
    contents = Location(summary.json).read_json()
    clusters, cluster_ids = contents["clusters"], read_column(run, "cluster_id")
    assert (clusters["count"], clusters["rows"]) == (len(set(cluster_ids)), 69)
    assert [entry["rows"] for entry in clusters["largest"]] == sorted(np.bincount(cluster_ids))[
        ::-1
    ][:12]
    queried_rows = scanner.query(run, contents["sql"]["clusters"]).to_pylist()
    for entry, queried_row in zip(clusters["largest"], queried_rows, strict=True):
        assert entry["content_types"] == dict(queried_row["content_types"])
        members = query_rows(
            run, f"SELECT shard, row FROM scores WHERE cluster_id = {entry['cluster_id']}"
        )
        assert len(entry["examples"]) == min(entry["rows"], 6)
        assert {(row["shard"], row["row"]) for row in entry["examples"]} <= set(members)
    section = Location(summary.html).read_bytes().decode().partition('id="clusters"')[2]
    assert section.count("<img") == sum(len(entry["examples"]) for entry in clusters["largest"])


@pytest.mark.parametrize("cluster_count", [0, -1, 70])
def test_cluster_count_out_of_range_is_refused(run, cluster_count):
    with pytest.raises(RefusedError, match="--clusters must be from 1 to 69"):
        scanner.cluster(run, clusters=cluster_count)
