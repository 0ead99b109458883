"""The files of the duplicate index. The driver imports this module, so it imports no faiss.

A *segment* holds the rows of some parts. An image's *address* is its segment's index, shifted left
by `ADDRESS_SHIFT`, plus its index in that segment.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from scanner.checks.duplicates.format import DESCRIPTOR_DTYPE, VECTOR_WIDTH, Descriptors, Indices
from scanner.storage.location import Location
from scanner.storage.records import RecordFile
from scanner.utils.concurrency import map_in_threads

ADDRESS_SHIFT = 32
PROBE_COUNT = 16
IMAGE_DTYPE = np.dtype([("key", "<i8"), ("cell", "<i4"), ("vector", "i1", VECTOR_WIDTH)])
# A new image, in each partition that has one of its nearest cells.
QUERY_DTYPE = np.dtype(
    [
        ("key", "<i8"),
        ("address", "<i8"),
        ("min_cosine", "<f4"),
        ("cells", "<i4", PROBE_COUNT),
        ("vector", "i1", VECTOR_WIDTH),
    ]
)
# Two images that have been compared. The lower key is first, since the order affects rounding.
EDGE_DTYPE = np.dtype([("keys", "<i8", 2), ("addresses", "<i8", 2), ("similarity", "<f4")])


class IndexedPart(NamedTuple):
    """A part of the run.

    Attributes:
        name: Its file name.
        key: Identifies its content.
        row_count: Includes the rows that have no usable image.
    """

    name: str
    key: int
    row_count: int


@dataclass(frozen=True, kw_only=True)
class IndexLayout:
    """The locations of one version of the index.

    Attributes:
        directory: Holds the files that later scans use.
        scratch_directory: Holds the files that only this update needs.
        quantizer_name: The prefix of the quantizer's file.
        update_name: The prefix of the other files that are not a segment's.
        segment_names: The prefixes of the segments' files. An update appends to them.
        partition_count: The number of search tasks.
        group_task_count: The number of grouping tasks.
    """

    directory: Location
    scratch_directory: Location
    quantizer_name: str
    update_name: str
    segment_names: tuple[str, ...]
    partition_count: int
    group_task_count: int

    @property
    def quantizer_file(self) -> Location:
        """The centroids."""
        return self.directory / f"{self.quantizer_name}_quantizer.safetensors"

    @property
    def edges_file(self) -> RecordFile:
        """Every edge that the searches have found, partitioned by grouping task."""
        location = self.directory / f"{self.update_name}_edges.bin"
        return RecordFile(location, EDGE_DTYPE, self.group_task_count)

    @property
    def components_file(self) -> Location:
        """The `image_key` and the connected `component` of each image that has a match."""
        return self.scratch_directory / f"{self.update_name}_components.parquet"

    def get_rows_file(self, segment: int) -> Location:
        """Return the table of the segment's rows, with what grouping needs from their scores."""
        return self.directory / f"{self.segment_names[segment]}_rows.parquet"

    def get_images_file(self, segment: int) -> RecordFile:
        """Return the file of the segment's distinct images, ordered by cell."""
        location = self.directory / f"{self.segment_names[segment]}_images.bin"
        return RecordFile(location, IMAGE_DTYPE, self.partition_count)

    def get_descriptors_file(self, segment: int) -> RecordFile:
        """Return the file of their descriptors, in the same order."""
        location = self.directory / f"{self.segment_names[segment]}_descriptors.bin"
        return RecordFile(location, DESCRIPTOR_DTYPE)

    def list_segment_files(self, segment: int) -> list[Location]:
        """Return the three files above."""
        record_files = self.get_images_file(segment), self.get_descriptors_file(segment)
        return [self.get_rows_file(segment), *(file.location for file in record_files)]

    def get_queries_file(self, segment: int) -> RecordFile:
        """Return the file of a new segment's queries."""
        location = self.scratch_directory / f"{self.segment_names[segment]}_queries.bin"
        return RecordFile(location, QUERY_DTYPE, self.partition_count)

    def get_matches_file(self, partition: int) -> RecordFile:
        """Return the file of the edges that a search task finds."""
        location = self.scratch_directory / f"{self.update_name}_matches_{partition}.bin"
        return RecordFile(location, EDGE_DTYPE)

    def get_ranks_file(self, task: int) -> Location:
        """Return a grouping task's input: `component` and `image_key`, best image first."""
        return self.scratch_directory / f"{self.update_name}_ranks_{task}.parquet"

    def get_groups_file(self, task: int) -> Location:
        """Return a grouping task's output: `image_key`, `kept_key` and `similarity`."""
        return self.scratch_directory / f"{self.update_name}_groups_{task}.parquet"

    def get_comparisons_file(self, task: int) -> RecordFile:
        """Return the file of the edges that a grouping task adds, which need not be matches."""
        location = self.directory / f"{self.update_name}_comparisons_{task}.bin"
        return RecordFile(location, EDGE_DTYPE)

    def read_descriptors(self, addresses: Indices) -> Descriptors:
        """Return the descriptors at `addresses`, which are distinct and ascending."""
        descriptors = np.empty(len(addresses), DESCRIPTOR_DTYPE)

        def read_segment(segment: int) -> None:
            first_address = segment << ADDRESS_SHIFT
            span = slice(*addresses.searchsorted([first_address, (segment + 1) << ADDRESS_SHIFT]))
            file = self.get_descriptors_file(segment)
            descriptors[span] = file.read_records(addresses[span] - first_address)

        map_in_threads(read_segment, np.unique(addresses >> ADDRESS_SHIFT).tolist())
        return descriptors


def normalize_edges(edges: np.ndarray) -> np.ndarray:
    """Return the distinct pairs among `edges`, each with its lower key first."""
    edges = edges.copy()
    is_reversed = edges["keys"][:, 0] > edges["keys"][:, 1]
    for field in ("keys", "addresses"):
        edges[field][is_reversed] = edges[field][is_reversed, ::-1]
    edges = edges[np.lexsort(edges["keys"].T)]
    is_first = np.ones(len(edges), bool)
    is_first[1:] = (edges["keys"][1:] != edges["keys"][:-1]).any(1)
    return np.asarray(edges[is_first])
