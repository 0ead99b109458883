"""Files of fixed-size NumPy records, of which a reader fetches one partition or chosen records.

A file is P + 1 little-endian int64 offsets, in records, and then the records of its P partitions.
Unlike a Parquet footer, the offsets need not be read in full, so a read costs the same for any P.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanner.storage.location import Location

OFFSET_DTYPE = np.dtype("<i8")
MAX_GAP_BYTES = 16 << 10  # two ranges that are closer are read with one request
MAX_REQUEST_BYTES = 16 << 20


@dataclass(frozen=True)
class RecordFile:
    """One file. Every method raises StorageError if it cannot be read or written."""

    location: Location
    dtype: np.dtype[Any]
    partition_count: int = 1

    @property
    def _header_size(self) -> int:
        return (self.partition_count + 1) * OFFSET_DTYPE.itemsize

    def write(self, records: NDArray[Any], partitions: NDArray[np.integer] | None = None) -> None:
        """Write `records`. `partitions` has the partition of each, in ascending order."""
        offsets = np.array([0, len(records)])
        if partitions is not None:
            offsets = partitions.searchsorted(np.arange(self.partition_count + 1))
        content = np.ascontiguousarray(records, self.dtype).view(np.uint8)
        self.location.write_bytes(b"".join([offsets.astype(OFFSET_DTYPE).data, content.data]))

    def read_offsets(self, partitions: range) -> NDArray[np.int64]:
        """Return the index of each partition's first record, and the end of the last partition."""
        span = (
            partitions.start * OFFSET_DTYPE.itemsize,
            (partitions.stop + 1) * OFFSET_DTYPE.itemsize,
        )
        return np.frombuffer(self.location.read_ranges([span])[0], OFFSET_DTYPE)

    def read_partition(self, partition: int = 0) -> tuple[int, NDArray[Any]]:
        """Return the index of the partition's first record, and its records."""
        start, stop = self.read_offsets(range(partition, partition + 1)).tolist()
        return start, self._read_spans([(start, stop)] if start < stop else [])

    def read_all(self) -> NDArray[Any]:
        """Return the records of all partitions."""
        return np.frombuffer(self.location.read_bytes(), self.dtype, offset=self._header_size)

    def read_records(self, indices: NDArray[np.int64]) -> NDArray[Any]:
        """Return the records at `indices`, which are distinct and ascending."""
        itemsize = self.dtype.itemsize
        is_first = np.ones(len(indices), bool)
        is_first[1:] = np.diff(indices) * itemsize > MAX_GAP_BYTES
        is_first[1:] |= np.diff(indices * itemsize // MAX_REQUEST_BYTES) > 0
        starts, stops = indices[is_first], indices[np.roll(is_first, -1)] + 1
        records = self._read_spans([*zip(starts.tolist(), stops.tolist(), strict=True)])
        shifts = (stops - starts).cumsum() - stops
        return np.asarray(records[indices + shifts[is_first.cumsum() - 1]])

    def _read_spans(self, spans: list[tuple[int, int]]) -> NDArray[Any]:
        header_size, itemsize = self._header_size, self.dtype.itemsize
        ranges = [
            (header_size + start * itemsize, header_size + stop * itemsize) for start, stop in spans
        ]
        return np.frombuffer(b"".join(self.location.read_ranges(ranges)), self.dtype)
