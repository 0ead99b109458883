"""Globs and brace ranges as DATA."""

import pytest

import scanner
from benchmarks.layouts import write_files
from tests.layouts import read_dataset
from tests.support import make_rows

NAMES = ["a/00.parquet", "a/01.parquet", "a/10.parquet", "a/b/02.parquet", "v[2]/{0,1}.parquet"]
NAMES += ["v[2]/0.parquet", "v2/0.parquet", "a/.hidden.parquet"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("a/{00..01}.parquet", ["00.parquet", "01.parquet"]),
        ("a/*.parquet", ["00.parquet", "01.parquet", "10.parquet"]),
        ("a/**/0?.parquet", ["00.parquet", "01.parquet", "b/02.parquet"]),
        ("*/b", ["a/b/02.parquet"]),
        ("{a,v2}/[0]*", ["a/00.parquet", "a/01.parquet", "v2/0.parquet"]),
        ("v[2]/{0,1}.parquet", ["{0,1}.parquet"]),
        ("v[2]/*.parquet", ["0.parquet", "{0,1}.parquet"]),
    ],
)
def test_pattern_selects_files_unless_it_exists_literally(tmp_path, pattern, expected):
    write_files(tmp_path, dict.fromkeys(NAMES, make_rows([0])))
    assert sorted(read_dataset(f"{tmp_path}/{pattern}")[0].shard_names) == expected


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("a/{00..02}.parquet", "a/02.parquet does not exist"),
        ("a/*.tar", "matches no file"),
        ("a/{0..999}{0..9999}.tar", "over 1,000,000 expansions"),
        ("a/{0.tar", "does not exist"),
    ],
)
def test_invalid_pattern_is_refused(tmp_path, pattern, message):
    write_files(tmp_path, dict.fromkeys(NAMES, make_rows([0])))
    with pytest.raises(scanner.RefusedError, match=message):
        read_dataset(f"{tmp_path}/{pattern}")


def test_run_follows_its_pattern_to_new_files(tmp_path, reference):
    pattern, run = f"{tmp_path}/data/*/*.parquet", tmp_path / "data/run"
    write_files(tmp_path, {"data/day1/a.parquet": make_rows(range(3))})
    scanner.scan(pattern, run, reference=reference, duplicates=False)
    write_files(tmp_path, {"data/day2/a.parquet": make_rows(range(3, 5))})
    summary = scanner.scan(pattern, run)
    assert (summary.rows, summary.scanned_rows) == (5, 2)
    with pytest.raises(scanner.RefusedError, match="overlaps the input"):
        scanner.export(run, tmp_path / "data/clean")
