"""Scans with `--scorer`."""

import shlex
import subprocess
import sys
from pathlib import Path

import duckdb
import pyarrow as pa
import pytest
from PIL import Image

import scanner
from scanner.cli.parser import build_parser
from scanner.pipeline.context import PipelineContext
from tests.scorers.support import (
    EXAMPLE_NAME,
    read_documented_example,
    write_documented_example,
    write_scorer,
)
from tests.support import encode_image, make_rows, query_rows, write_shard, write_shards

DOUBLED_LENGTH = "def score(s, b): return {'caption_length': [2 * len(t) for t in b.captions]}"
RATIO_SQL = "SELECT caption_length / length(caption), count(*) FROM audit GROUP BY 1"


@pytest.fixture(autouse=True)
def _enter_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_documented_command(index, *extra_arguments):
    arguments = shlex.split(read_documented_example("sh").splitlines()[index])[1:]
    options = vars(build_parser().parse_args([*arguments, *map(str, extra_arguments)]))
    assert options.pop("run_command")(**options) == 0


def test_documented_example(tmp_path, reference):
    white, black = (encode_image(Image.new("L", (40, 40), level)) for level in (255, 0))
    rows = {
        "image": [white, b"not an image", black, white],
        "caption": ["a mug for $5", "a mug", "a black mug", None],
    }
    write_shard(tmp_path / "data/a.parquet", pa.table(rows))
    write_documented_example(tmp_path)
    run_documented_command(0, "--reference", reference, "--no-duplicates")

    # From here on, an import of the module fails the test.
    (tmp_path / "shop_scorers.py").write_text("raise KeyboardInterrupt")
    sql = """SELECT white_fraction, mentions_price, abs(caption_match - clip_score) < 1e-5,
             setting IN ('studio', 'street', 'home') FROM audit ORDER BY row"""
    expected = [(1, True, True, True), (None,) * 4, (0, False, True, True), (None,) * 4]
    assert query_rows("run", sql) == expected
    with duckdb.connect() as connection:
        connection.execute((tmp_path / "run/views.sql").read_text())
        assert connection.execute(sql).fetchall() == expected
    run_documented_command(1)
    assert "white_fraction" in Path(scanner.report("run").html).read_text()
    assert scanner.export("run", "priced", where="mentions_price", workers=1).copied_rows == 1


@pytest.mark.slow
def test_scorer_is_added_remembered_changed_and_removed(tmp_path, reference, capsys):
    def run_nightly(**options):
        summary = scanner.nightly("data", "run", reference=reference, duplicates=False, **options)
        assert summary.night, summary.message
        return summary

    write_shards(tmp_path / "data", [6])
    run_nightly()
    assert run_nightly(scorers=write_scorer(tmp_path)).scanned_rows == 6
    assert "have changed: scoring its 6 rows again" in capsys.readouterr().err

    write_shard(tmp_path / "data/b.parquet", range(6, 10))
    summary = run_nightly()
    assert summary.scanned_rows == 4
    assert query_rows("run", RATIO_SQL) == [(1, 10)]

    write_scorer(tmp_path, "def score(self, batch): return 1 / 0")
    with pytest.raises(scanner.RefusedError, match=r"Length failed .*user_scorers.py, line 11"):
        scanner.scan("data", "run")
    assert query_rows("run", RATIO_SQL) == [(1, 10)]

    write_scorer(tmp_path, DOUBLED_LENGTH)
    assert run_nightly().scanned_rows == 10
    assert query_rows("run", RATIO_SQL) == [(2, 10)]

    (tmp_path / "user_scorers.py").unlink()
    with pytest.raises(scanner.RefusedError, match=r"No module named .* --scorer none"):
        scanner.scan("data", "run")
    run_nightly(scorers="none")
    assert "caption_length" not in scanner.query("run", "FROM scores").column_names
    assert query_rows(summary.night, RATIO_SQL) == [(1, 10)]


@pytest.mark.slow
def test_sample_values_are_reused_only_for_the_same_scorer(tmp_path, tiny_model, monkeypatch):
    """The scorer logs its rows, which shows that the fit's corrupted rows do not reach it."""
    write_shards(tmp_path / "data", [300])
    log_rows = "def score(s, b): open('log', 'a').write('.' * len(b)); return {'caption_length': "
    options = {"model": tiny_model, "duplicates": False}
    name = write_scorer(tmp_path, log_rows + "[len(t) for t in b.captions]}")
    with monkeypatch.context() as patch:
        patch.setattr("scanner.pipeline.scan.reconstruct_rows", lambda *_: sys.exit())
        with pytest.raises(SystemExit):  # leaves the sample in the run
            scanner.scan("data", "run", scorers=name, **options)
    assert len((tmp_path / "log").read_text()) == 300

    write_scorer(tmp_path, DOUBLED_LENGTH)
    scanner.scan("data", "run")
    assert query_rows("run", RATIO_SQL) == [(2, 300)]


@pytest.mark.slow
def test_executable_with_several_workers(tmp_path, reference):
    write_shards(tmp_path / "data", [30, 30])
    command = [Path(sys.executable).with_name("shardscan"), "scan", "data", "--out", "run"]
    command += ["--reference", reference, "--workers", "2", "--no-duplicates"]
    write_documented_example(tmp_path)
    command += ["--scorer", write_scorer(tmp_path), "--scorer", EXAMPLE_NAME]
    subprocess.run(command, check=True)
    assert query_rows("run", RATIO_SQL) == [(1, 60)]
    assert query_rows("run", "SELECT count(setting) FROM scores") == [(60,)]


def test_collision_with_a_kept_column_is_refused(tmp_path, reference, monkeypatch):
    monkeypatch.delattr(PipelineContext, "start_workers")
    write_shard(tmp_path / "data/a.parquet", make_rows([0]).append_column("Caption_Length", [[1]]))
    options = {"reference": reference, "keep": "Caption_Length"}
    with pytest.raises(scanner.RefusedError, match="also a column of --keep"):
        scanner.scan("data", "run", scorers=write_scorer(tmp_path), **options)


def test_stored_scorer_is_not_imported_from_the_run(tmp_path, reference):
    write_shards(tmp_path / "data", [2])
    scanner.scan(
        "data", "run", reference=reference, duplicates=False, scorers=write_scorer(tmp_path)
    )
    metadata_file = tmp_path / "run/shardscan-run.json"
    metadata_file.write_text(metadata_file.read_text().replace("user_scorers", "run.scorers"))
    write_scorer(tmp_path / "run", "raise KeyboardInterrupt", module_name="scorers")
    with pytest.raises(scanner.RefusedError, match="would be imported from the run itself"):
        scanner.scan("data", "run")
