"""The external data and reference values that benchmarks and some tests compare against."""

import os
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

import scanner
from scanner.checks.reference.store import BUILTIN_REFERENCE, Reference
from scanner.checks.reference.whitening import Whitening
from scanner.models.weights import DEFAULT_CPU_MODEL, PINNED_MODELS, Precision, locate_weights
from scanner.storage.location import Location

SHARED_DIRECTORY = Path(os.environ.get("SHARDSCAN_SHARED", Path(__file__).parents[2] / "shared"))
DATA_DIRECTORY = SHARED_DIRECTORY / "data"
MISSING_DATA_MESSAGE = (
    f"There is no data in {DATA_DIRECTORY}. Set SHARDSCAN_SHARED: see docs/performance.md."
)
PAPER_ROW_COUNT = 5_000


class Agreement(NamedTuple):
    """The similarity of two sets of whitened norms. The errors are relative."""

    rank_correlation: float
    median_error: float
    max_error: float

    def __str__(self) -> str:
        return (
            f"rank correlation {self.rank_correlation:.5f}, "
            f"median error {self.median_error:.5%}, max {self.max_error:.5%}"
        )


def compute_agreement(norms: NDArray[Any], expected: NDArray[Any]) -> Agreement:
    """Compare `norms` with `expected`, which holds the same rows in the same order."""
    ranks = [values.argsort().argsort().tolist() for values in (norms, expected)]
    errors = np.abs(norms / expected - 1)
    return Agreement(statistics.correlation(*ranks), float(np.median(errors)), errors.max())


def load_paper_reference() -> Reference:
    """Return the W-CLIP authors' COCO whitening for ViT-L-14, as a reference."""
    arrays = np.load(DATA_DIRECTORY / "wclip-paper/matrices.npz")
    whitenings = {
        modality: Whitening(
            mean=arrays[f"{prefix}_mean"].astype(np.float64),
            matrix=np.ascontiguousarray(arrays[f"{prefix}_matrix"], np.float64),
            row_count=PAPER_ROW_COUNT,
        )
        for modality, prefix in (("image", "image"), ("caption", "text"))
    }
    return Reference(model=PINNED_MODELS["ViT-L-14"], whitenings=whitenings)


def get_default_reference(scratch_directory: Path, model: str, precision: Precision) -> Location:
    """Return a reference with every default check for `model` and `precision`.

    It is the built-in reference if that matches, else one fitted on COCO in `scratch_directory`.
    """
    locate_weights(PINNED_MODELS[model])  # so that the caller does not time a download
    if (model, precision) == (DEFAULT_CPU_MODEL, "auto"):
        return BUILTIN_REFERENCE
    directory = scratch_directory / f"{model}-{precision}"
    scanner.fit(
        DATA_DIRECTORY / "coco", directory, model=model, precision=precision, workers=1, quiet=True
    )
    return Location.parse(directory)


def read_score_files(run_directory: Path) -> pa.Table:
    """Read a finished run's scores in input order, without DuckDB."""
    scores = pq.read_table(run_directory / "scores")
    return scores.sort_by([("shard", "ascending"), ("row", "ascending")])
