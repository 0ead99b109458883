"""Updates of a duplicate index with several segments and partitions, on synthetic signatures."""

import pytest

from benchmarks import scale
from benchmarks.synthetic_run import create_empty_run
from scanner.data.shard import Dataset
from scanner.pipeline.stages import deduplicate
from scanner.runs import duplicate_index
from tests.support import query_rows, snapshot_files

SHARD_ROWS, SOURCE_ROW_COUNT = 400, 2_000
GROUPS_SQL = "FROM duplicates ORDER BY shard, row"


class SyntheticRun:
    def __init__(self, parent):
        (parent / "data").mkdir(parents=True)
        (parent / "data" / "unused.parquet").touch()
        self.directory = parent / "run"
        self._run = create_empty_run(
            self.directory, detects_duplicates=True, with_output_columns=True
        )
        self._run.begin_fit(Dataset(shards=[], unreadable_shards={}))

    def scan_shards(self, indices, worker_count=None):
        shards = [range(index * SHARD_ROWS, (index + 1) * SHARD_ROWS) for index in indices]
        row_ranges = [scale.write_shard(self._run, shard, SOURCE_ROW_COUNT) for shard in shards]
        scale.finish_scan(self.directory, row_ranges, "cpu", worker_count)
        return query_rows(self.directory, GROUPS_SQL)


@pytest.fixture(autouse=True)
def use_small_tasks(monkeypatch):
    for name in ("SEGMENT_ROWS", "PARTITION_ROWS", "GROUP_TASK_ROWS"):
        monkeypatch.setattr(duplicate_index, name, 2 * SHARD_ROWS)


def test_update_reads_only_new_parts_and_equals_a_fresh_search(tmp_path, capsys):
    run = SyntheticRun(tmp_path / "updated")
    run.scan_shards(range(5))
    segment_files = snapshot_files(run.directory, "duplicate-index/*_descriptors.bin")
    assert len(segment_files) == 3
    run.scan_shards(range(6))
    assert "duplicates of 400 rows" in capsys.readouterr().err
    nights = [(range(2_000), SOURCE_ROW_COUNT), (range(2_000, 2_400), SOURCE_ROW_COUNT)]
    accuracy = scale.measure_accuracy(run.directory, nights)
    assert accuracy.pop("wrongly_grouped_rows") == 0
    assert set(accuracy.values()) == {1}

    # The first shard has the originals of the placeholder and of the popular images.
    actual_groups = run.scan_shards(range(1, 6))
    assert "Rebuilding" not in capsys.readouterr().err
    assert segment_files.items() < snapshot_files(run.directory, "duplicate-index/*").items()
    assert actual_groups == SyntheticRun(tmp_path / "fresh").scan_shards(range(1, 6))
    assert not (run.directory / "search").exists()


@pytest.mark.parametrize(
    ("shard_indices", "max_imbalance", "cause"),
    [(range(5), 16, "doubled"), ([1], 16, "removed"), (range(3), 0.5, "unlike the others")],
)
def test_outdated_index_is_rebuilt(
    tmp_path, capsys, monkeypatch, shard_indices, max_imbalance, cause
):
    run = SyntheticRun(tmp_path)
    run.scan_shards(range(2))
    (old_file,) = run.directory.glob("duplicate-index/*_descriptors.bin")
    monkeypatch.setattr(duplicate_index, "MAX_PARTITION_IMBALANCE", max_imbalance)
    assert run.scan_shards(shard_indices)
    assert cause in capsys.readouterr().err
    assert not old_file.exists()


@pytest.mark.parametrize("pattern", ["index.json", "*_descriptors.bin"])
def test_damaged_index_is_rebuilt(tmp_path, capsys, pattern):
    run = SyntheticRun(tmp_path)
    run.scan_shards(range(2))
    (file,) = run.directory.glob(f"duplicate-index/{pattern}")
    file.write_bytes(file.read_bytes()[:-10])
    assert run.scan_shards(range(3))
    stderr = capsys.readouterr().err
    assert f"{file.name} is missing or truncated" in stderr
    assert "duplicates of 1,200 rows" in stderr


@pytest.mark.parametrize("worker_count", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_interrupted_update_repeats_only_unfinished_tasks(tmp_path, monkeypatch, worker_count):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    run = SyntheticRun(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(duplicate_index.IndexUpdate, "commit", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            run.scan_shards(range(5))
    assert query_rows(run.directory, GROUPS_SQL) == []
    next(run.directory.glob("search/*_matches_1.bin")).write_bytes(b"")

    task_counts, run_task_stage = {}, deduplicate.PipelineContext.run_task_stage

    def record_tasks(context, stage, task_groups, label, **options):
        task_counts[label] = len(task_groups[0])
        run_task_stage(context, stage, task_groups, label, **options)

    monkeypatch.setattr(deduplicate.PipelineContext, "run_task_stage", record_tasks)
    run.scan_shards(range(5), worker_count)
    assert task_counts == {
        "Searching for duplicates": 1,
        "Connecting duplicates": 1,
        "Grouping duplicates": 3,
    }
    accuracy = scale.measure_accuracy(run.directory, [(range(2_000), SOURCE_ROW_COUNT)] * 2)
    assert (accuracy["pair_recall"], accuracy["wrongly_grouped_rows"]) == (1, 0)
