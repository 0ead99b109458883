"""The rows of the scanned run that these tests share, and access to its embeddings."""

import numpy as np
import safetensors.numpy

import scanner
from scanner.checks.reference.store import Reference
from scanner.storage.location import Location
from tests.support import make_rows

ROWS = make_rows(range(2000, 2070)).to_pylist()
ROWS[1]["image"] = b"<html>"
ROWS[2] |= {"id": "=1+1", "caption": ""}
ROWS[3] |= {"id": "007", "caption": ""}
ROWS[4]["id"] = ROWS[5]["id"] = "repeated"
ROWS[41] = ROWS[3] | {"id": "copy"}


def read_raw_embeddings(run):
    """Return the (shard, row) of each usable image, and its embedding before the whitening."""
    sql = "FROM embeddings WHERE image_embedding IS NOT NULL ORDER BY shard, row"
    table = scanner.query(run, sql)
    whitening = Reference.load(Location.parse(run) / "reference").whitenings["image"]
    keys = [*zip(table["shard"].to_pylist(), table["row"].to_pylist(), strict=True)]
    return keys, whitening.unwhiten(np.stack(table["image_embedding"].to_numpy()))


def read_column(run, name):
    """Return the column's values in the rows of `read_raw_embeddings`."""
    sql = f"SELECT {name} FROM audit WHERE status = 'ok' ORDER BY shard, row"
    return scanner.query(run, sql)[0].to_numpy()


def write_head(path, input_size=16, output_count=1):
    """Write a linear head with the bias 5, and return its weight."""
    weight = np.random.default_rng(0).normal(size=(output_count, input_size))
    safetensors.numpy.save_file({"weight": weight, "bias": np.full(output_count, 5.0)}, path)
    return weight


def interrupt_after_first_task(monkeypatch, label):
    """Raise KeyboardInterrupt when the stage with the progress bar `label` finishes a task."""

    def advance(progress, count, **_):
        if count and progress._label == label:
            raise KeyboardInterrupt

    monkeypatch.setattr("scanner.utils.progress.Progress.advance", advance)
