"""Every layout, read from a real S3 server."""

import os
from collections import Counter
from statistics import median

import scanner
from benchmarks.layouts import LAYOUTS, write_files
from scanner.models.clip.embedder import Embedder
from scanner.models.weights import resolve_model
from scanner.runs.parts import RowRange
from scanner.schema import Status
from scanner.storage import filesystem
from tests.layouts import discover_dataset, read_dataset
from tests.loaders import CPU, create_process_loader, create_thread_loader, extract_table
from tests.support import make_rows

ROWS = make_rows(range(4)).to_pylist()


def test_every_layout_gives_the_same_rows_as_on_local_disk(tmp_path, s3, s3_server):
    for name, layout in LAYOUTS.items():
        write_files(tmp_path / f"{name} [é] #1?", layout(ROWS))
    write_files(tmp_path, {"0.tar": b"", "empty/a.jpg": b"", "empty/a.txt": b""})
    s3_server.upload(tmp_path, s3)
    (local, local_rows), (remote, remote_rows) = read_dataset(tmp_path), read_dataset(s3.url)
    assert remote_rows == local_rows
    assert len(remote_rows) == 4 * len(LAYOUTS) + 1
    assert remote.read_errors == local.read_errors == {"0.tar": "the file is empty"}


def test_reader_processes_load_every_layout(tmp_path, s3, s3_server, tiny_model):
    for name, layout in LAYOUTS.items():
        write_files(tmp_path / "data" / name, layout(ROWS))
    s3_server.upload(tmp_path / "data", s3)
    shards = discover_dataset(s3.url, tmp_path / "run").shards
    row_ranges = [RowRange(shard=shard, key="", rows=range(shard.row_count)) for shard in shards]
    embedder = Embedder(resolve_model(str(tiny_model)), CPU, 2)
    table = extract_table(embedder, create_process_loader(embedder), *row_ranges)
    assert table["status"].to_pylist() == [Status.OK] * 4 * len(LAYOUTS)
    assert table == extract_table(embedder, create_thread_loader(embedder), *row_ranges)


def test_paths_outside_the_root_are_not_read(tmp_path, s3, s3_server, unused_server_address):
    data, image = s3 / "data", ROWS[0]["image"]
    paths = {
        "a.jpg": image,
        f"{data}/a.jpg": image,
        "b.jpg": Status.NOT_FOUND,
        "../out.jpg": Status.OUTSIDE_ROOT,
        str(tmp_path / "out.jpg"): Status.OUTSIDE_ROOT,
        f"{data}/../out.jpg": Status.URL,
        f"a.jpg::{s3}/out.jpg": Status.URL,
        f"https://me:hunter2hunter2@{unused_server_address}/a.jpg": Status.URL,
    }
    write_files(
        tmp_path, {"data/a.parquet": {"image": [*paths]}, "data/a.jpg": image, "out.jpg": image}
    )
    s3_server.upload(tmp_path, s3)
    rows = read_dataset(data.url)[1]
    assert [row.image for row in rows] == [*paths.values()]
    assert "hunter2" not in rows[-1].id


def test_nightly_diff_similar_and_export_work_on_s3(tmp_path, s3, s3_server, reference):
    write_files(tmp_path / "data", LAYOUTS["webdataset"](ROWS) | {"policy.yaml": "min_rows: 4"})
    s3_server.upload(tmp_path / "data", data := s3 / "data [1]")
    run, policy = s3 / "run *", (data / "policy.yaml").url
    first = scanner.nightly(data.url, run.url, reference=reference, policy=policy, duplicates=False)
    (data / "1.tar").write_bytes(b"")
    second = scanner.nightly(data.url, run.url, policy=policy)

    assert (first.outcome, second.outcome) == ("passed", "policy_failed")
    assert [shard.shard for shard in scanner.diff(first.night, run.url).shards] == ["1.tar"]
    assert len(scanner.similar(first.night, id="id0")) == 3
    assert scanner.export(first.night, (s3 / "clean").url, where="true").rows == 4
    assert [row.image for row in read_dataset((s3 / "clean").url)[1]] == [
        row["image"] for row in ROWS
    ]
    stored_bytes = b"".join((run / name).read_bytes() for name in run.list_files(recursive=True))
    assert b"Failed" in stored_bytes
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        assert os.environ[name].encode() not in stored_bytes


def test_small_file_is_read_with_one_request(tmp_path, s3, s3_server, reference, monkeypatch):
    shards = {f"{index}.parquet": make_rows([index]) for index in range(12)}
    data, run = s3_server.upload(write_files(tmp_path / "data", shards), s3 / "data"), s3 / "run"
    scanner.scan(data.url, run.url, reference=reference, device="cpu", duplicates=False)
    request_counts, send_request = Counter(), filesystem.send_request

    def count_and_send(url, request, **options):
        request_counts[url] += 1
        return send_request(url, request, **options)

    monkeypatch.setattr(filesystem, "send_request", count_and_send)

    def measure_median_requests(directory, command, *arguments, **options):
        request_counts.clear()
        command(*arguments, **options)
        return median(
            request_counts[(directory / name).url] for name in directory.list_files(recursive=False)
        )

    assert measure_median_requests(data, read_dataset, data.url) == 2, (
        "one for discovery, one for the rows"
    )
    assert measure_median_requests(run / "scores", scanner.report, run.url) == 1
    assert measure_median_requests(run / "embeddings", scanner.similar, run.url, id="id3") == 1
    slerp_options = {"run": run.url, "out": (s3 / "strip.png").url, "steps": 2}
    assert (
        measure_median_requests(run / "embeddings", scanner.slerp, "id3", "id4", **slerp_options)
        <= 4
    )
    assert (s3 / "strip.png").read_bytes().startswith(b"\x89PNG")
    assert scanner.inspect(run.url).image == scanner.inspect(reference).image
