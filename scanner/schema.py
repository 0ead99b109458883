"""Row statuses, input limits, and the Arrow schemas of the stored tables and the views.

The JSON files in `schemas/` are generated from `VIEWS`. In array names, the suffix gives the
shape: N is the number of rows, M the number of non-null rows, and D the vector length.
"""

from collections.abc import Sequence
from enum import StrEnum

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# Inputs above these limits are rejected.
MAX_PIXELS = 200_000_000
MAX_FILE_BYTES = 256 << 20
MAX_CAPTION_BYTES = 1 << 20
MAX_TABULAR_FILE_BYTES = 512 << 20

MODALITIES = ("image", "caption")
VECTOR_KINDS = ("embedding", "taps")  # each tower's embedding and hidden features, as stored
SCORE_DECIMALS = 6  # later digits are rounding noise that depends on the batch size
MCM_DECIMALS = 10  # with 1,000 classes, all MCM values lie within 0.0003 of each other
DEFAULT_FALSE_ALARM_RATE = 0.02
MAX_FALSE_ALARM_RATE = 0.5  # a finding with a larger p-value is not stored
DEFAULT_DUPLICATE_THRESHOLD = 0.8
MIN_DUPLICATE_THRESHOLD = 0.5  # a match with a lower similarity is not stored
POORLY_RECONSTRUCTED = "image_poorly_reconstructed"
INTERNAL_COLUMN_PREFIX = "own__"  # reserved for the views' intermediate columns
# In the `scores/` parts of a shard with labels, for `export` to verify. A null label is "".
SCORED_LABEL_COLUMN = f"{INTERNAL_COLUMN_PREFIX}label"
# In the `sample/` parts that have custom scorers' columns: a digest of those scorers.
CUSTOM_SCORERS_COLUMN = f"{INTERNAL_COLUMN_PREFIX}scorers"


class Status(StrEnum):
    """Whether a row's image was scored, and if not, why."""

    OK = "ok"
    MISSING = "missing"
    EMPTY = "empty"
    NOT_FOUND = "not_found"
    OUTSIDE_ROOT = "outside_root"
    URL = "url"
    NOT_AN_IMAGE = "not_an_image"
    TRUNCATED = "truncated"
    CORRUPT = "corrupt"
    TOO_LARGE = "too_large"
    UNREADABLE = "unreadable"
    CRASHED = "crashed"
    NOT_FINITE = "not_finite"


def define_column(
    name: str, data_type: pa.DataType, description: str, *, nullable: bool = True
) -> pa.Field:
    """Return an Arrow field with `description` in its metadata."""
    return pa.field(name, data_type, nullable, metadata={"description": description})


def _define_required_column(name: str, data_type: pa.DataType, description: str) -> pa.Field:
    return define_column(name, data_type, description, nullable=False)


FINDINGS = pa.list_(
    pa.struct([("reason", pa.string()), ("p_value", pa.float64()), ("named", pa.bool_())])
)

SHARD_FIELD = _define_required_column(
    "shard", pa.string(), "The file or directory path, relative to the inputs' common parent."
)
ROW_FIELD = _define_required_column("row", pa.int64(), "The row's zero-based index in its shard.")
ID_FIELD = _define_required_column(
    "id", pa.large_string(), "The row's id as text, else its image's path, else shard:row."
)
SD_ERROR_FIELD = define_column(
    "sd_recon_error", pa.float64(), "Stable Diffusion's reconstruction error, if it was computed."
)

# The columns of the files in `scores/`. The view of that name adds SD_ERROR_FIELD.
SCORES = pa.schema(
    [
        SHARD_FIELD,
        ROW_FIELD,
        ID_FIELD,
        _define_required_column(
            "status",
            pa.string(),
            f"ok, or why the image is unusable: {', '.join(list(Status)[1:])}.",
        ),
        define_column("caption", pa.large_string(), "The full caption."),
        define_column("width", pa.int32(), "The image's width in pixels, after orientation."),
        define_column("height", pa.int32(), "The image's height in pixels, after orientation."),
        define_column("image_digest", pa.int64(), "64 bits of a usable image file's SHA-256."),
        define_column("image_norm", pa.float64(), "Whitened image norm. Higher is more anomalous."),
        define_column("image_loglik", pa.float64(), "The image's W-CLIP log-likelihood."),
        define_column(
            "caption_norm", pa.float64(), "Whitened caption norm. Higher is more anomalous."
        ),
        define_column("caption_loglik", pa.float64(), "The caption's W-CLIP log-likelihood."),
        define_column(
            "clip_score",
            pa.float64(),
            "Cosine of the raw image and caption embeddings. Lower is a worse match.",
        ),
        define_column(
            "recon_error",
            pa.float64(),
            "The denoiser's reconstruction error. Higher is more anomalous.",
        ),
        define_column("predicted_class", pa.string(), "CLIP's zero-shot class prediction."),
        define_column("class_probability", pa.float64(), "The probability of predicted_class."),
        define_column("label_class", pa.string(), "The class that the row's label names."),
        define_column(
            "mcm", pa.float64(), "Maximum softmax over the classes. Lower is more anomalous."
        ),
        define_column(
            "negative_score", pa.float64(), "Log odds of negative labels. Higher is more anomalous."
        ),
        define_column(
            "ood_score", pa.float64(), "The row's maximum surprisal. Higher is more anomalous."
        ),
        define_column(
            "ood_p_value",
            pa.float64(),
            "The fraction of clean rows with at least this ood_score. Uniform on clean data.",
        ),
        _define_required_column(
            "findings",
            FINDINGS,
            "Each candidate reason, with the lowest false-alarm rate at which it is reported.",
        ),
    ]
)

THUMBNAIL_SIDE = 8  # of the center crop's gray levels, in the column `thumbnail`
# What a worker extracts from a row before the scorers run. See `scorers.columns.SCORED_FEATURES`.
FEATURES = pa.schema(
    [
        *(SCORES.field(name) for name in ("shard", "row", "id", "status", "caption")),
        *(SCORES.field(name) for name in ("width", "height", "image_digest")),
        ("damage", pa.string()),
        ("label", pa.large_string()),
        ("label_name", pa.large_string()),
        ("expects_caption", pa.bool_()),
        ("caption_fault", pa.string()),
        ("darkest", pa.uint8()),
        ("brightest", pa.uint8()),
        ("thumbnail", pa.binary()),
        ("whole_thumbnail", pa.binary()),
        ("picture", pa.large_binary()),
        ("has_trained_heads", pa.bool_()),
        *(
            (f"{modality}_{kind}", pa.list_(pa.float32()))
            for modality in MODALITIES
            for kind in VECTOR_KINDS
        ),
    ]
)

RECONSTRUCTIONS = pa.schema(
    [
        SHARD_FIELD,
        ROW_FIELD,
        SD_ERROR_FIELD,
        define_column("p_value", pa.float64(), "The lowest false-alarm rate that flags the row."),
    ]
)

AUDIT = pa.schema(
    [
        *SCORES,
        SD_ERROR_FIELD,
        _define_required_column("flagged", pa.bool_(), "Whether the row has a reason."),
        _define_required_column(
            "reasons", pa.list_(pa.string()), "Why the row is flagged, with named defects first."
        ),
    ]
)

DUPLICATES = pa.schema(
    [
        SHARD_FIELD,
        ROW_FIELD,
        ID_FIELD,
        _define_required_column("kept_shard", pa.string(), "The shard of the group's kept row."),
        _define_required_column("kept_row", pa.int64(), "With kept_shard, identifies the group."),
        _define_required_column("kept_id", pa.large_string(), "The id of the group's kept row."),
        _define_required_column("group_rows", pa.int64(), "The number of rows in the group."),
        _define_required_column("kept", pa.bool_(), "Whether this is the kept row."),
        define_column(
            "reason", pa.string(), "duplicate_exact or duplicate_near. NULL if not flagged."
        ),
        define_column(
            "similarity",
            pa.float64(),
            "Of the row's image to the kept row's, up to 1. NULL in an earlier release's table.",
        ),
    ]
)

# The columns of the files in `duplicates/`, sorted by shard and row. If `similarity` is below the
# duplicate threshold, the fallback columns apply, whose row is the best one with the same pixels.
STORED_DUPLICATES = pa.schema(
    [
        *map(DUPLICATES.field, ["shard", "row", "id", "kept_shard", "kept_row", "kept_id"]),
        *map(DUPLICATES.field, ["similarity", "reason"]),
        *(
            DUPLICATES.field(name).with_name(f"fallback_{name}").remove_metadata()
            for name in ("shard", "row", "id", "reason")
        ),
    ]
)

BOILERPLATE = pa.schema(
    [
        _define_required_column("caption", pa.large_string(), "Lowercased and trimmed."),
        _define_required_column(
            "pictures", pa.int64(), "The number of distinct images with this caption."
        ),
    ]
)

SHARDS = pa.schema(
    [
        SHARD_FIELD,
        _define_required_column("status", pa.string(), "ok, unfinished, or the read error."),
        define_column("rows", pa.int64(), "The shard's row count. NULL if it could not be opened."),
        _define_required_column("scored_rows", pa.int64(), "Its row count in the scores view."),
    ]
)

EMBEDDINGS = pa.schema(
    [
        SHARD_FIELD,
        ROW_FIELD,
        ID_FIELD,
        define_column("image_embedding", pa.list_(pa.float16()), "The whitened image embedding."),
        define_column(
            "caption_embedding", pa.list_(pa.float16()), "The whitened caption embedding."
        ),
    ]
)

REVIEWS = pa.schema(
    [
        SHARD_FIELD,
        ROW_FIELD,
        ID_FIELD,
        _define_required_column("decision", pa.string(), "keep or drop."),
    ]
)

# The columns that `cluster` adds to `scores`.
CLUSTER_COLUMNS = pa.schema(
    [
        define_column("cluster_id", pa.int32(), "The k-means cluster of the image's embedding."),
        define_column(
            "nearest_similarity",
            pa.float64(),
            "The highest cosine to an image that ranks earlier in the cluster, and at least 0.",
        ),
    ]
)

VIEWS = {
    "scores": SCORES.append(SD_ERROR_FIELD),
    "audit": AUDIT,
    "duplicates": DUPLICATES,
    "boilerplate": BOILERPLATE,
    "reconstructions": RECONSTRUCTIONS,
    "shards": SHARDS,
    "embeddings": EMBEDDINGS,
    "reviews": REVIEWS,
}


def get_kept_column_names(keep: Sequence[str]) -> list[str]:
    """Return the name in `scores` of each source column in `keep`.

    A name that collides with a column of `AUDIT`, or with an earlier one of `keep`, gets the prefix
    "source_". The comparison is case-insensitive, as it is in SQL.
    """
    used_names, names = set(AUDIT.names), []
    for name in keep:
        while name.lower() in used_names or name.lower().startswith(INTERNAL_COLUMN_PREFIX):
            name = f"source_{name}"
        used_names.add(name.lower())
        names.append(name)
    return names


def to_vector_column(matrix_MD: NDArray[np.floating], present_N: NDArray[np.bool_]) -> pa.Array:
    """Return a list column with `matrix_MD`'s rows where `present_N` is true, else NULL."""
    offsets = np.concatenate([[0], present_N.cumsum()]) * matrix_MD.shape[1]
    return pa.ListArray.from_arrays(
        offsets.astype(np.int32), matrix_MD.ravel(), mask=pa.array(~present_N)
    )


def from_vector_column(column: pa.ChunkedArray) -> tuple[NDArray[np.floating], NDArray[np.bool_]]:
    """Invert `to_vector_column`.

    Returns:
        The (M, D) matrix of the non-null rows, and the (N,) mask that selects them.
    """
    present_N = column.is_valid().to_numpy()
    values = column.combine_chunks().flatten().to_numpy()
    return values.reshape(present_N.sum(), len(values) // max(present_N.sum(), 1)), present_N


def to_nullable_column(values_M: NDArray[np.generic], present_N: NDArray[np.bool_]) -> pa.Array:
    """Return a column with `values_M` where `present_N` is true, else NULL."""
    return pa.array(values_M).take(pa.array(present_N.cumsum() - 1, mask=~present_N))


def to_binary_column(matrix_MD: NDArray[np.generic], present_N: NDArray[np.bool_]) -> pa.Array:
    """Return a binary column with the bytes of `matrix_MD`'s rows where `present_N` is true."""
    offsets = np.concatenate([[0], present_N.cumsum()]) * matrix_MD.shape[1] * matrix_MD.itemsize
    buffers = map(pa.py_buffer, (offsets.astype(np.int32), matrix_MD.tobytes()))
    validity = pa.array(present_N).buffers()[1]
    return pa.Array.from_buffers(pa.binary(), len(present_N), [validity, *buffers])
