"""Labels are checked without a `--classes` file."""

import json

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import scanner
from tests.support import encode_image, make_image, write_shard

COLORS = ["red", "green", "blue"]
WRONG_ROW_COUNT = 10


def make_labeled_rows(seeds, class_names):
    """Return tinted images with a `ClassLabel`. The first rows have the next color's label."""
    images, labels = [], []
    for index, seed in enumerate(seeds):
        image = make_image(seed)
        tint = Image.new("RGB", image.size, COLORS[seed % 3])
        images.append(encode_image(Image.blend(image, tint, 0.6)))
        labels.append(class_names.index(COLORS[(seed + (index < WRONG_ROW_COUNT)) % 3]))
    features = {"label": {"names": class_names, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    return pa.table({"image": images, "label": [*labels[:-1], -1]}, metadata=metadata)


def assert_wrong_labels_are_flagged(run):
    rows = scanner.query(run, "FROM audit ORDER BY row").to_pylist()
    is_flagged = np.array(["pair_wrong_label" in row["reasons"] for row in rows])
    assert is_flagged[:WRONG_ROW_COUNT].all()
    assert is_flagged[WRONG_ROW_COUNT:].mean() <= 0.02
    assert min(row["label_error_probability"] for row in rows[:WRONG_ROW_COUNT]) > 0.5
    assert [row["label_class"] for row in rows[:3]] == ["green", "blue", "red"]
    assert (rows[-1]["label_class"], rows[-1]["label_error_probability"]) == (None, None)


@pytest.mark.slow
def test_class_label_metadata_checks_fitted_and_later_rows(
    tmp_path, tiny_model, monkeypatch, capfd
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    data = write_shard(tmp_path / "a.parquet", make_labeled_rows(range(300), COLORS))
    scanner.scan(data, tmp_path / "run", model=tiny_model, duplicates=False, workers=1)
    assert "1 label matched no class, such as '-1'" in capfd.readouterr().err
    assert not [*tmp_path.glob("cache/shardscan/words-*")]
    assert_wrong_labels_are_flagged(tmp_path / "run")

    # This shard numbers the same classes differently.
    data = write_shard(tmp_path / "b.parquet", make_labeled_rows(range(300, 360), COLORS[::-1]))
    reference = tmp_path / "run/reference"
    scanner.scan(data, tmp_path / "later", reference=reference, duplicates=False, workers=1)
    assert_wrong_labels_are_flagged(tmp_path / "later")
