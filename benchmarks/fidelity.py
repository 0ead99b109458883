"""Compare a ViT-L-14 scan with open_clip's float32 norms under the W-CLIP authors' matrices."""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq

import scanner
from benchmarks.baselines import (
    DATA_DIRECTORY,
    MISSING_DATA_MESSAGE,
    Agreement,
    compute_agreement,
    load_paper_reference,
    read_score_files,
)
from scanner.execution.executor import Device
from scanner.models.weights import Precision
from scanner.storage.location import Location


def measure_fidelity(
    scratch_directory: Path, device: Device, precision: Precision = "auto"
) -> dict[str, Agreement]:
    reference = load_paper_reference()
    replace(reference, model=reference.model.with_precision(precision)).save(
        Location.parse(scratch_directory / "reference")
    )
    scanner.scan(
        DATA_DIRECTORY / "coco-full",
        scratch_directory / "run",
        reference=scratch_directory / "reference",
        device=device,
        duplicates=False,
    )
    scores = read_score_files(scratch_directory / "run").sort_by("id")
    expected = pq.read_table(DATA_DIRECTORY / "wclip-paper/coco-full-expected.parquet").sort_by(
        "id"
    )
    return {
        column: compute_agreement(scores[column].to_numpy(), expected[column].to_numpy())
        for column in ("image_norm", "caption_norm")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    options = parser.parse_args()
    if not DATA_DIRECTORY.is_dir():
        sys.exit(MISSING_DATA_MESSAGE)
    with tempfile.TemporaryDirectory() as scratch_directory:
        for column, result in measure_fidelity(
            Path(scratch_directory), options.device, options.precision
        ).items():
            print(f"{column}: {result}")


if __name__ == "__main__":
    main()
