"""Files of fixed-size records."""

import numpy as np
import pytest

from scanner.errors import StorageError
from scanner.storage.location import Location
from scanner.storage.records import RecordFile

DTYPE = np.dtype([("key", "<i8"), ("payload", "u1", 1_000)])


@pytest.fixture(params=["local", "memory"])
def file(request, tmp_path):
    url = str(tmp_path) if request.param == "local" else f"memory://{tmp_path.name}"
    records = np.zeros(500, DTYPE)
    records["key"] = np.arange(500)
    file = RecordFile(Location(url) / "records.bin", DTYPE, 4)
    file.write(records, np.repeat([0, 2], [100, 400]))
    return file


def test_partitions_are_read_separately(file):
    partitions = [*map(file.read_partition, range(4))]
    assert [(start, len(rows)) for start, rows in partitions] == [
        (0, 100),
        (100, 0),
        (100, 400),
        (500, 0),
    ]
    assert partitions[2][1]["key"].tolist() == [*range(100, 500)]
    assert file.read_all()["key"].tolist() == [*range(500)]


@pytest.mark.parametrize("count", [0, 1, 10, 100, 500])
def test_chosen_records_are_read(file, count):
    indices = np.sort(np.random.default_rng(count).choice(500, count, replace=False))
    assert file.read_records(indices)["key"].tolist() == indices.tolist()


def test_truncated_file_is_an_error(file):
    file.location.write_bytes(file.location.read_bytes()[:-1])
    with pytest.raises(StorageError, match=r"records\.bin: .*truncated"):
        file.read_records(np.array([499]))
