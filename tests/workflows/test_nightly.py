"""Consecutive nightly jobs: the rows scanned, the gate's verdict and the retained snapshots."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageFilter

import scanner
from scanner.errors import WorkerError
from tests.support import encode_image, query_rows, read_scores, run_cli, write_shard, write_shards


def blur_images(table):
    images = (Image.open(io.BytesIO(content)) for content in table["image"].to_pylist())
    files = [encode_image(image.filter(ImageFilter.GaussianBlur(4))) for image in images]
    return table.set_column(table.column_names.index("image"), "image", pa.array(files))


def read_outcome(run):
    return json.loads((run / "nightly.json").read_text())


@pytest.mark.slow
def test_gate_fails_only_while_a_shard_is_blurred_with_real_weights(tmp_path, shared_data):
    rows = pq.read_table(next((shared_data / "coco").glob("*.parquet")))
    data, run = tmp_path / "data", tmp_path / "run"
    for index in range(6):
        write_shard(data / f"{index}.parquet", rows.slice(20 * index, 20))
    first = scanner.nightly(data, run, device="cpu")
    write_shard(data / "4.parquet", blur_images(rows.slice(80, 20)))
    write_shard(data / "6.parquet", rows.slice(120, 20))
    second = scanner.nightly(data, run)
    write_shard(data / "4.parquet", rows.slice(80, 20))
    third = scanner.nightly(data, run)

    results = [(summary.outcome, summary.scanned_rows) for summary in (first, second, third)]
    assert results == [("passed", 120), ("policy_failed", 40), ("passed", 20)]
    assert "shard.reasons.image_blurred" in second.message
    assert "4.parquet" in second.message
    assert [*second.worst_shards] == ["4.parquet", "6.parquet"]


@pytest.mark.slow
def test_consecutive_jobs_gate_diff_and_retain_snapshots(tmp_path, reference):
    data, run = write_shards(tmp_path / "data", [50] * 6), tmp_path / "run"
    (policy := tmp_path / "policy.yaml").write_text("set: {flagged: 20%}")
    first = scanner.nightly(data, run, reference=reference, policy=policy, keep_nights=2)
    assert (first.outcome, first.scanned_rows, first.diff) == ("passed", 300, None)
    first_scores, original_rows = read_scores(run), pq.read_table(data / "d.parquet")

    black_images = [encode_image(Image.new("RGB", (40, 40 + row))) for row in range(50)]
    write_shard(data / "d.parquet", original_rows.set_column(1, "image", pa.array(black_images)))
    write_shard(data / "g.parquet", range(1000, 1050))
    stdout, stderr = run_cli(
        "nightly", data, "--out", run, "--policy", policy, expected_exit_code=1
    )
    second = read_outcome(run)
    assert (second["outcome"], second["scanned_rows"]) == ("policy_failed", 100)
    assert json.loads(stdout)["night"] == second["night"] != first.night
    assert second["verdict"]["failures"][0]["shard"] == "d.parquet"
    assert "in d.parquet, and the limit is" in stderr
    assert second["rows"] == {"old": 300, "new": 350, "added": 50, "removed": 0, "changed": 50}
    changed_shards = json.loads((run / "diff.json").read_text())["shards"]
    assert [shard["shard"] for shard in changed_shards] == ["d.parquet", "g.parquet"]
    assert json.loads((run / "report.json").read_text())["passed"] is False
    assert read_scores(first.night) == first_scores

    write_shard(data / "d.parquet", original_rows)
    scanner.scan(data, run)  # a plain scan must also keep the snapshots' files
    third = scanner.nightly(data, run, policy=policy)
    assert (third.outcome, third.previous_night) == ("passed", second["night"])
    snapshots = [second["night"], third.night]
    assert sorted(map(str, (run / "nights").iterdir())) == snapshots
    sql = "SELECT count(*) FROM audit WHERE shard = 'd.parquet' AND 'image_placeholder' IN reasons"
    assert [query_rows(snapshot, sql) for snapshot in snapshots] == [[(50,)], [(0,)]]
    assert pq.read_table(run / "scores").num_rows == 400, "the first d.parquet's part is deleted"
    with pytest.raises(scanner.RefusedError, match="is a nightly snapshot"):
        scanner.scan(data, third.night)

    (run / "nights/2999-01-01").mkdir()  # the incomplete snapshot that a killed job leaves
    (data / "a.parquet").write_bytes(b"")
    policy.write_text("set: {flagged: 20%}\nunreadable_shards: 1")
    fourth = scanner.nightly(data, run, policy=policy)
    assert (fourth.outcome, fourth.exit_code) == ("unreadable_shards", 3)
    assert fourth.previous_night == third.night
    assert fourth.worst_shards == {"a.parquet": "the file is empty; 50 rows removed"}


def test_outcome_file_has_the_cause_of_a_refusal(tmp_path):
    run = tmp_path / "run"
    stdout, _ = run_cli("nightly", tmp_path / "missing", "--out", run, expected_exit_code=2)
    assert json.loads(stdout)["outcome"] == read_outcome(run)["outcome"] == "refused"
    assert "missing does not exist" in read_outcome(run)["message"]

    data = write_shards(tmp_path / "data", [5])
    (policy := tmp_path / "policy.yaml").write_text("shard: {reasons: {blurred: 0}}")
    scanner.nightly(data, run, policy=policy)
    assert "Did you mean image_blurred" in read_outcome(run)["message"]
    assert [path.name for path in run.iterdir()] == ["nightly.json"], "nothing was scanned"

    assert scanner.nightly(data, run, keep_nights=0).outcome == "refused"
    assert "--keep-nights must be at least 1" in read_outcome(run)["message"]

    assert scanner.nightly(data, tmp_path).outcome == "refused"
    assert not (tmp_path / "nightly.json").exists()


@pytest.mark.parametrize(
    "error", [KeyError("column"), WorkerError.from_exception(KeyError("column"))], ids=type
)
def test_bug_is_recorded_as_stopped_and_propagates(tmp_path, monkeypatch, error):
    def raise_error(config):
        raise error

    monkeypatch.setattr("scanner.workflows.nightly.run_scan", raise_error)
    with pytest.raises(type(error)):
        scanner.nightly(tmp_path / "data", tmp_path / "run")
    outcome = read_outcome(tmp_path / "run")
    assert outcome["outcome"] == "stopped"
    assert "KeyError: 'column'" in outcome["message"]
