"""Boilerplate is told from repeated captions that describe their images, with real weights."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import scanner
from scanner.schema import BOILERPLATE
from tests.edited_runs import update_run_state
from tests.support import query_rows, write_shard

pytestmark = pytest.mark.slow

UNDESCRIPTIVE_CAPTIONS = ["image description not available", "keine beschreibung verfügbar"]
BOILERPLATE_SQL = "SELECT caption FROM boilerplate ORDER BY caption"


def test_only_undescriptive_captions_are_boilerplate(tmp_path, shared_data):
    def read_images(name, row_count):
        return pq.read_table(shared_data / name)["image"][:row_count].to_pylist()

    data, run = tmp_path / "data", tmp_path / "run"
    shards = {
        "a": {"image": read_images("coco", 16), "caption": UNDESCRIPTIVE_CAPTIONS * 8},
        "b": {"image": read_images("plants", 8), "caption": ["a photo of sks flower"] * 8},
        "c": {"image": read_images("textures", 5), "caption": ["n01440764"] * 5},
        "d": {"image": read_images("scenes", 5), "caption": [f"scene {name}" for name in "abcde"]},
    }
    for name, columns in shards.items():
        write_shard(data / f"{name}.parquet", pa.table(columns))
    summary = scanner.scan(data, run, model="ViT-B-32", workers=1)
    expected_rows = [(caption,) for caption in [*UNDESCRIPTIVE_CAPTIONS, "n01440764"]]
    assert query_rows(run, BOILERPLATE_SQL) == expected_rows

    # A run whose captions were all taken for labels is corrected without scoring a row.
    pq.write_table(BOILERPLATE.empty_table(), next(run.glob("boilerplate/*")))
    update_run_state(run, boilerplate_version=0, reasons={})
    rescan_summary = scanner.scan(data, run)
    assert (rescan_summary.scanned_rows, rescan_summary.reasons) == (0, summary.reasons)
    assert query_rows(run, BOILERPLATE_SQL) == expected_rows

    # Without distinct captions, the remaining ones are labels, so the class id passes too.
    (data / "d.parquet").unlink()
    scanner.scan(data, run, workers=1)
    assert query_rows(run, BOILERPLATE_SQL) == expected_rows[:-1]


def test_labels_in_a_language_that_clip_cannot_read_are_not_boilerplate(tmp_path, shared_data):
    images = pq.read_table(shared_data / "plants")["image"][:10].to_pylist()
    captions = ["цветок крупным планом", "растение в саду"] * 5
    data = write_shard(tmp_path / "a.parquet", pa.table({"image": images, "caption": captions}))
    scanner.scan(data, tmp_path / "run", model="ViT-B-32", workers=1)
    assert query_rows(tmp_path / "run", BOILERPLATE_SQL) == []
