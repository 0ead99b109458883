"""Synthetic signatures with planted duplicates. Any part can be generated on its own.

Vectors are clustered as CLIP's are: domains and topics of Zipf-distributed sizes, and within a
topic a low-dimensional subspace. The topics are the same at every size, so more rows are denser.
Thumbnails are sums of random textures.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scanner.checks.duplicates.alignment import filter_images, get_blur_matrix
from scanner.checks.duplicates.format import (
    CHROMA_SIDE,
    DESCRIPTOR_DTYPE,
    LUMA_SIDE,
    NEUTRAL_CHROMA,
    SIGNATURES_SCHEMA,
    VECTOR_WIDTH,
    Descriptors,
    Float32Array,
    Indices,
    normalize_in_place,
)
from scanner.schema import to_binary_column

BANK_SIZE, TERM_COUNT = 4_096, 3  # an image is the sum of this many entries of a bank
DOMAIN_COUNT, TOPIC_COUNT, SUBSPACE_WIDTH = 64, 4_096, 24
DOMAIN_VARIANCE, TOPIC_VARIANCE, SUBSPACE_VARIANCE, NOISE_VARIANCE = 0.25, 0.2, 0.45, 0.1
# Each block of rows starts with the planted ones. All other rows are originals.
BLOCK_ROWS = 200
POPULAR_IMAGE_COUNT = 1_000


class RowKind(NamedTuple):
    """A kind of planted row.

    Attributes:
        rows_per_block: Its frequency.
        distances: The range of its vector's cosine distance from the original's. Those of the edits
            span what ViT-B-32 gives for nine in ten photos.
    """

    rows_per_block: int
    distances: tuple[float, float]


KINDS = {
    "placeholder": RowKind(1, (0, 0)),  # one file, in every block
    "identical": RowKind(3, (0, 0)),
    "recompressed": RowKind(3, (0.01, 0.1)),
    "popular": RowKind(1, (0.01, 0.1)),  # recompressed copies of a few images
    "cropped": RowKind(2, (0.05, 0.18)),
    "watermarked": RowKind(1, (0.02, 0.2)),
    "lookalike": RowKind(10, (0.05, 0.2)),  # a similar vector with other pixels, which is no copy
}
BLOCK_KINDS = np.array([name for name, kind in KINDS.items() for _ in range(kind.rows_per_block)])


class SyntheticRows(NamedTuple):
    """What some rows are.

    Attributes:
        kinds: A key of `KINDS`, or "original".
        sources: The position of the original that each row is derived from, or its own.
    """

    kinds: NDArray[np.str_]
    sources: Indices


def plan_rows(positions: Indices, source_row_count: int) -> SyntheticRows:
    """Choose the kind of each row, and its source among the first `source_row_count` rows."""
    block_kinds = np.r_[BLOCK_KINDS, ["original"] * (BLOCK_ROWS - len(BLOCK_KINDS))]
    kinds, block_count = block_kinds[positions % BLOCK_ROWS], source_row_count // BLOCK_ROWS
    blocks = _hash(positions, 0) % block_count
    offsets = _hash(positions, 1) % (BLOCK_ROWS - len(BLOCK_KINDS))
    is_popular, is_placeholder = kinds == "popular", kinds == "placeholder"
    ranks = POPULAR_IMAGE_COUNT ** (_hash(positions[is_popular], 2) % 10**6 / 10**6)
    blocks[is_popular], offsets[is_popular] = ranks.astype(int) % block_count, 0
    blocks[is_placeholder], offsets[is_placeholder] = 0, 1
    sources = blocks * BLOCK_ROWS + len(BLOCK_KINDS) + offsets
    return SyntheticRows(kinds, np.where(kinds == "original", positions, sources))


def generate_signatures(positions: Indices, source_row_count: int) -> tuple[pa.Table, Indices]:
    """Return the `SIGNATURES_SCHEMA` table and the `image_digest` of the rows at `positions`."""
    kinds, sources = plan_rows(positions, source_row_count)
    rng, vectors = np.random.default_rng(positions[0]), _generate_vectors(sources)
    descriptors = _generate_descriptors(np.where(kinds == "lookalike", positions, sources))
    is_same_file = np.isin(kinds, ["original", "identical", "placeholder"])
    for name, kind in KINDS.items():
        if kind.distances[1]:
            (rows,) = (kinds == name).nonzero()
            cosines = 1 - rng.uniform(*kind.distances, (len(rows), 1))
            noise = normalize_in_place(rng.standard_normal(vectors[rows].shape, np.float32))
            vectors[rows] = cosines * vectors[rows] + np.sqrt(1 - cosines**2) * noise
            descriptors["luma"][rows, 0] = _edit_images(descriptors["luma"][rows, 0], name, rng)
    digests = _hash(np.where(is_same_file, sources, positions), 3)
    return encode_signatures(vectors, descriptors), digests


def encode_signatures(vectors: Float32Array, descriptors: Descriptors) -> pa.Table:
    """Return a `SIGNATURES_SCHEMA` table with no null."""
    quantized = (127 * vectors / np.abs(vectors).max(1, keepdims=True)).round().astype(np.int8)
    is_present = np.ones(len(vectors), bool)
    columns = [to_binary_column(rows, is_present) for rows in (quantized, descriptors[:, None])]
    return pa.table(columns, schema=SIGNATURES_SCHEMA)


def _hash(values: Indices, seed: int) -> Indices:
    """Return 63 pseudorandom bits for each value, by SplitMix64's finalizer."""
    bits = (values.astype(np.uint64) * 16 + seed) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray((bits ^ bits >> 31) >> 1, np.int64)


def _sum_entries(bank: NDArray[np.number], image_ids: Indices, seed: int) -> NDArray[np.number]:
    total = bank[_hash(image_ids, seed) % BANK_SIZE]
    for term in range(1, TERM_COUNT):
        total += bank[_hash(image_ids, seed + term) % BANK_SIZE]
    return np.asarray(total)


@cache
def _generate_banks() -> dict[str, NDArray[np.number]]:
    rng = np.random.default_rng(0)

    def sample_vectors(count: int, variance: float, width: int = VECTOR_WIDTH) -> Float32Array:
        return rng.standard_normal((count, width), np.float32) * np.float32(variance / width) ** 0.5

    domains = sample_vectors(DOMAIN_COUNT, DOMAIN_VARIANCE)[np.arange(TOPIC_COUNT) % DOMAIN_COUNT]
    subspace = sample_vectors(BANK_SIZE, SUBSPACE_VARIANCE / TERM_COUNT, SUBSPACE_WIDTH)
    noise = rng.standard_normal((BANK_SIZE, LUMA_SIDE, LUMA_SIDE), np.float32)
    # With these weights, a thumbnail has about as much fine detail as that of a COCO photo.
    textures = sum(blur**0.3 * filter_images(noise, get_blur_matrix(blur)) for blur in (0.7, 2, 5))
    return {
        "topics": domains + sample_vectors(TOPIC_COUNT, TOPIC_VARIANCE),
        "signs": rng.choice(np.float32([-1, 1]), (DOMAIN_COUNT, VECTOR_WIDTH)),
        "offsets": subspace @ sample_vectors(SUBSPACE_WIDTH, 1),
        "noise": sample_vectors(BANK_SIZE, NOISE_VARIANCE / TERM_COUNT),
        "textures": np.clip(42 + 14 * textures / np.std(textures), 0, 85).astype(np.uint8),
    }


def _generate_vectors(image_ids: Indices) -> Float32Array:
    banks = _generate_banks()
    topics = (TOPIC_COUNT ** (_hash(image_ids, 4) % 10**9 / 10**9)).astype(int)
    offsets = _sum_entries(banks["offsets"], image_ids, 5) * banks["signs"][topics % DOMAIN_COUNT]
    noise = _sum_entries(banks["noise"], image_ids, 8)
    return normalize_in_place(np.asarray(banks["topics"][topics] + offsets + noise, np.float32))


def _generate_descriptors(image_ids: Indices) -> Descriptors:
    descriptors = np.zeros(len(image_ids), DESCRIPTOR_DTYPE)
    descriptors["luma"][:, 0] = _sum_entries(_generate_banks()["textures"], image_ids, 11)
    # Among millions, some images have the same textures. These bits keep their keys distinct.
    bits = np.unpackbits(_hash(image_ids, 14).view(np.uint8)).reshape(
        -1, 1, CHROMA_SIDE, CHROMA_SIDE
    )
    descriptors["chroma"] = NEUTRAL_CHROMA + bits
    return descriptors


def _edit_images(images: NDArray[np.uint8], kind: str, rng: np.random.Generator) -> Float32Array:
    edited = images.astype(np.float32)
    if kind == "cropped":
        length = rng.uniform(0.8, 0.95) * (LUMA_SIDE - 1)
        centers = rng.uniform(0, LUMA_SIDE - 1 - length) + np.linspace(0, length, LUMA_SIDE)
        weights = (1 - np.abs(centers[:, None] - np.arange(LUMA_SIDE))).clip(0)
        edited = filter_images(edited, weights.astype(np.float32))
    elif kind == "watermarked":
        edited[:, -7:-3, -12:-2] = 255
    return np.asarray((edited + rng.integers(-1, 2, edited.shape, np.int8)).round().clip(0, 255))
