"""Exports for a trainer, read with the loaders that trainers use."""

import io
import json
import tarfile
import zlib
from types import SimpleNamespace

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset
from PIL import Image

import scanner
from benchmarks.layouts import build_tar, write_files
from scanner.errors import RefusedError
from scanner.pipeline.export.metadata import ExportRequest
from scanner.pipeline.export.sample_files import pack_tasks
from scanner.pipeline.export.tasks import ExportTask
from tests.execution.fakes import InProcessHandle
from tests.layouts import read_dataset
from tests.real_layouts import REAL_LAYOUTS
from tests.support import encode_image, make_image, make_rows, query_rows, snapshot_files

ROWS = make_rows(range(23)).to_pylist()
ROWS[1]["image"] = encode_image(make_image(1), "BMP")
ROWS[2]["image"] = encode_image(make_image(2), "PNG")
UNSAFE_IDS = ["../../up", "/root", "a.b/c", "same", "same", "C:\\x", "", "=1+1"]


@pytest.fixture(scope="module")
def run(tmp_path_factory, reference):
    data = tmp_path_factory.mktemp("formats") / "data"
    rows = pa.Table.from_pylist(ROWS[:8]).set_column(0, "id", [UNSAFE_IDS])
    rows = rows.append_column("width", [[float("nan"), *[0.5] * 7]])
    rows = rows.append_column("label", [["cat", "7"] * 4])
    members = {}
    for row in ROWS[8:15]:
        members |= {f"{row['id']}.jpg": row["image"], f"{row['id']}.txt": row["caption"]}
        members |= {f"{row['id']}.json": '{"url": "u"}', f"{row['id']}.dat": b"\0"}
    write_files(data, {"a.parquet": rows, "b.tar": build_tar(members)})
    REAL_LAYOUTS["zipped_coco"](data / "c", ROWS[15:19])
    REAL_LAYOUTS["base64_tsv"](data / "d", ROWS[19:])
    scanner.scan(data, run_directory := data.with_name("run"), reference=reference)
    return run_directory


@pytest.fixture(autouse=True)
def _run_workers_in_process(monkeypatch):
    monkeypatch.setattr("scanner.execution.executor.SubprocessHandle", InProcessHandle)


def get_pixels(image):
    image = Image.open(io.BytesIO(image)) if isinstance(image, bytes) else image
    return image.convert("RGB").tobytes()


EXPECTED_SAMPLES = [(get_pixels(row["image"]), row["caption"]) for row in ROWS]


def test_open_clip_trains_on_every_row_of_evenly_sized_tars(run, tmp_path, tiny_model):
    import open_clip
    from open_clip_train.data import get_wds_dataset
    from open_clip_train.params import parse_args

    summary = scanner.export(run, tmp_path, where="true", format="webdataset", tar_rows=5)
    sizes = json.loads((tmp_path / "sizes.json").read_text())
    assert (summary.rows, sizes) == (
        23,
        {f"0000{i}.tar": size for i, size in enumerate([4, 5, 4, 5, 5])},
    )
    pattern = f"{tmp_path}/{{00000..00004}}.tar"
    arguments = parse_args(["--train-data", pattern, "--batch-size", "1", "--workers", "0"])
    arguments.world_size, arguments.rank = 1, 0
    data = get_wds_dataset(
        arguments,
        lambda image: zlib.crc32(get_pixels(image)),
        is_train=True,
        tokenizer=lambda text: [text],
        model_traits=open_clip.get_model_traits(open_clip.create_model(f"local-dir:{tiny_model}")),
    )
    assert sorted(
        (int(batch["image"][0]), batch["text"][0]) for batch in data.dataloader
    ) == sorted((zlib.crc32(pixels), caption) for pixels, caption in EXPECTED_SAMPLES)


def test_tar_samples_have_their_other_columns_and_scores(run, tmp_path):
    scanner.export(run, tmp_path, where="true", format="webdataset", with_scores=True)
    samples = [
        *webdataset.WebDataset(str(tmp_path / "00000.tar"), shardshuffle=False).decode("pil")
    ]
    records = [sample["json"] for sample in samples]
    assert [record["id"] for record in records[:8]] == UNSAFE_IDS
    assert [
        (record["shard"], record["row"], record["ood_score"]) for record in records
    ] == query_rows(run, "SELECT shard, row, ood_score FROM audit ORDER BY shard, row")
    assert (records[0]["width"], records[0]["shardscan_width"]) == (None, make_image(0).width)
    assert (records[8]["url"], records[15]["image_id"], samples[1]["cls"]) == ("u", 0, 7)
    with tarfile.open(tmp_path / "00000.tar") as tar:
        assert [name for name in tar.getnames() if name.startswith("000000008")] == [
            f"000000008.{extension}" for extension in ("jpg", "txt", "dat", "json")
        ]
        assert tar.extractfile("000000002.png").read() == ROWS[2]["image"]


def test_image_folder_is_read_by_datasets_and_by_a_scan(run, tmp_path):
    out = tmp_path / "out"
    scanner.export(run, out, where="true", format="imagefolder", with_scores=True)
    dataset = datasets.load_dataset("imagefolder", data_dir=str(out), cache_dir=tmp_path / "cache")
    assert [(get_pixels(row["image"]), row["text"]) for row in dataset["train"]] == EXPECTED_SAMPLES
    assert {"id", "ood_score", "reasons"} < {*dataset["train"].column_names}
    assert (out / "00000/000000004.txt").read_text() == ROWS[4]["caption"]
    assert [
        (get_pixels(row.image), row.caption) for row in read_dataset(out)[1]
    ] == EXPECTED_SAMPLES
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "out"]


@pytest.mark.parametrize(
    "layout", ["plain", "saved_dataset", "llava_parquet", "coco", "base64_tsv"]
)
def test_datasets_decodes_the_images_of_a_parquet_export(tmp_path, reference, layout):
    data, run, out = (tmp_path / name for name in ("data", "run", "out"))
    if layout == "plain":
        write_files(data, {"a.parquet": pa.Table.from_pylist(ROWS[:3])})
    else:
        REAL_LAYOUTS[layout](data, ROWS[:3])
    scanner.scan(data, run, reference=reference, duplicates=False)
    scanner.export(run, out, where="true", with_scores=True)
    dataset = datasets.load_dataset(str(out), cache_dir=tmp_path / "cache")["train"]
    images = [row["images"][0] if "images" in row else row["image"] for row in dataset]
    assert all(isinstance(image, Image.Image) for image in images)
    assert [*map(get_pixels, images)] == [pixels for pixels, _ in EXPECTED_SAMPLES[:3]]
    assert pq.read_table(out)["ood_score"].to_pylist() == [*dataset["ood_score"]]


@pytest.mark.parametrize(
    ("export_format", "name"), [("webdataset", "00000.tar"), ("imagefolder", "00000/000000003.jpg")]
)
def test_missing_file_is_written_again_and_another_format_is_refused(
    run, tmp_path, export_format, name
):
    scanner.export(run, tmp_path, where="true", format=export_format)
    files = snapshot_files(tmp_path, "0*")
    assert scanner.export(run, tmp_path, where="true", format=export_format).copied_rows == 0
    assert snapshot_files(tmp_path, "0*") == files
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).unlink()
    assert scanner.export(run, tmp_path, where="true", format=export_format).copied_rows == 23
    assert (tmp_path / name).read_bytes() == content
    with pytest.raises(RefusedError, match=f"holds an export with --format {export_format}"):
        scanner.export(run, tmp_path, where="true")


@pytest.mark.parametrize("tar_rows", [1, 3, 10, 1000])
def test_batches_cover_each_row_once_and_split_a_task_at_most_once(tar_rows):
    row_counts, layout = [1, 40, 2, 2, 7, 100, 1], SimpleNamespace(bytes_per_row=1)
    tasks = [
        ExportTask(index, layout, index, range(count)) for index, count in enumerate(row_counts)
    ]
    request = ExportRequest(
        where="true",
        false_alarm_rate=0.02,
        paper_rule=False,
        format="webdataset",
        tar_rows=tar_rows,
    )
    batches = pack_tasks(tasks, request)
    packed_tasks = [task for batch in batches for task in batch.tasks]
    assert [
        (task.selection_index, row) for task in packed_tasks for row in task.selection_rows
    ] == [(index, row) for index, count in enumerate(row_counts) for row in range(count)]
    assert all(
        len(batch) == sum(len(file.rows) for file in batch.sample_files) for batch in batches
    )
    sizes = [len(file.rows) for batch in batches for file in batch.sample_files]
    assert max(sizes) <= min(min(sizes) + 1, tar_rows)
    assert len(packed_tasks) <= 2 * len(tasks)
