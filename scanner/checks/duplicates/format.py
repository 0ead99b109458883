"""The stored form of an image's signature: a vector to search by, and a descriptor to verify by."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scanner.utils.hashing import compute_hash64

type Float32Array = NDArray[np.float32]
type Indices = NDArray[np.int64]
type Vectors = NDArray[np.int8]
type Descriptors = NDArray[np.void]

VECTOR_WIDTH = 96
LUMA_SIDE, CHROMA_SIDE = 32, 8
NEUTRAL_CHROMA = 128
WHOLE_THUMBNAIL_BYTES = LUMA_SIDE**2 + 2 * CHROMA_SIDE**2
DESCRIPTOR_DTYPE = np.dtype(
    [
        ("luma", np.uint8, (1, LUMA_SIDE, LUMA_SIDE)),
        ("chroma", np.uint8, (2, CHROMA_SIDE, CHROMA_SIDE)),
        ("is_tiny", np.bool_),  # the image has barely more pixels than its thumbnail
        ("has_text", np.bool_),  # its meaning is in text, which a thumbnail cannot resolve
    ]
)

# Both columns are NULL for an unusable image.
SIGNATURES_SCHEMA = pa.schema([("vector", pa.binary()), ("descriptor", pa.binary())])


def unpack_signatures(table: pa.Table) -> tuple[Vectors, Descriptors]:
    """Return the vectors and the descriptors of the non-null rows of a part."""
    descriptors = unpack_binary_column(table["descriptor"], DESCRIPTOR_DTYPE)
    return unpack_vectors(table["vector"]), descriptors


def unpack_vectors(column: pa.ChunkedArray) -> Vectors:
    """Return the non-null values of a `vector` column, as an (N, VECTOR_WIDTH) matrix."""
    return unpack_binary_column(column, np.dtype((np.int8, VECTOR_WIDTH)))


def unpack_binary_column(column: pa.ChunkedArray, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return the non-null values of a binary column, each of which holds one `dtype`."""
    values = column.drop_null().combine_chunks().cast(pa.binary(dtype.itemsize))
    offset = values.offset * dtype.itemsize
    return np.frombuffer(values.buffers()[1] or b"", dtype, len(values), offset)


def normalize_in_place(vectors_ND: Float32Array) -> Float32Array:
    """Scale each row to unit L2 norm and return the same array. Zero rows stay zero."""
    vectors_ND /= np.sqrt(np.einsum("nd,nd->n", vectors_ND, vectors_ND).clip(1e-30))[:, None]
    return vectors_ND


def to_unit_vectors(vectors_ND: Vectors) -> Float32Array:
    """Return stored vectors as floats of unit length."""
    return normalize_in_place(vectors_ND.astype(np.float32))


def compute_image_keys(descriptors_N: Descriptors) -> NDArray[np.int64]:
    """Return a hash of each descriptor. Rows with equal keys are one *image* to the search."""
    contents = descriptors_N.view((np.void, descriptors_N.itemsize)).tolist()
    return np.fromiter(map(compute_hash64, contents), np.int64, len(contents))
