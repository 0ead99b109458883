"""A data set's directory in Hugging Face's caches."""

import datasets
import pytest

from benchmarks.layouts import write_files
from scanner import RefusedError
from tests.layouts import read_dataset
from tests.support import make_rows


def test_repository_has_only_the_rows_of_its_main_revision(tmp_path):
    repository = tmp_path / "datasets--owner--photos"
    for revision, seeds in (("old", [0, 1]), ("new", [1, 2])):
        write_files(repository, {f"blobs/{revision}1": make_rows(seeds)})
        (repository / f"snapshots/{revision}").mkdir(parents=True)
        (repository / f"snapshots/{revision}/a.parquet").symlink_to(f"../../blobs/{revision}1")
    with pytest.raises(RefusedError, match="several revisions"):
        read_dataset(repository)
    write_files(repository, {"refs/main": "new"})
    for root in (tmp_path, repository, repository / "snapshots"):
        assert [row.id for row in read_dataset(root)[1]] == ["id1", "id2"]
    assert [row.id for row in read_dataset(repository / "snapshots/old")[1]] == ["id0", "id1"]


def test_prepared_dataset_has_its_class_names_and_no_cached_transforms(tmp_path):
    rows = make_rows(range(3)).append_column("label", [[1, 0, 1]])
    source = write_files(tmp_path, {"a.parquet": rows}) / "a.parquet"
    features = datasets.Features.from_arrow_schema(rows.schema)
    features |= {"image": datasets.Image(), "label": datasets.ClassLabel(names=["dog", "cat"])}
    dataset = datasets.Dataset.from_parquet(
        str(source), features=datasets.Features(features), cache_dir=tmp_path / "cache"
    )
    dataset.map(lambda _: {"caption": "mapped"})
    assert len([*tmp_path.rglob("*.arrow")]) == 2
    assert [(row.id, row.label_name) for row in read_dataset(tmp_path / "cache")[1]] == [
        ("id0", "cat"),
        ("id1", "dog"),
        ("id2", "cat"),
    ]
