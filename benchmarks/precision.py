"""The effect of each precision on the whitened norms, and on the flags on planted defects.

The audit set is scanned together with the Flickr rows, so that the norms are of over 1,000 rows.
The baseline is fitted and scanned with `--precision float32`. Each candidate scans with that
reference, and FP8, which cannot, with one of its own. Neither Ray, DuckDB nor faiss is needed.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

import scanner
from benchmarks.baselines import (
    DATA_DIRECTORY,
    MISSING_DATA_MESSAGE,
    compute_agreement,
    load_paper_reference,
    read_score_files,
)
from scanner.geometry import Space
from scanner.schema import DEFAULT_FALSE_ALARM_RATE, MODALITIES, from_vector_column


def read_reasons(run: Path) -> dict[str, list[str]]:
    """Return each row's reasons, without the dataset-level ones."""
    return {
        row["id"]: [
            x["reason"] for x in row["findings"] if x["p_value"] <= DEFAULT_FALSE_ALARM_RATE
        ]
        for row in read_score_files(run).select(["id", "findings"]).to_pylist()
    }


def format_audit_metrics(reasons: dict[str, list[str]], truth: list[dict[str, Any]]) -> str:
    clean = [bool(reasons[row["id"]]) for row in truth if row["kind"] == "clean"]
    detected = [
        any(reason.startswith(row["side"]) for reason in reasons[row["id"]])
        for row in truth
        if row["kind"] != "clean" and not row["side"].startswith("duplicate")
    ]
    return f"recall {np.mean(detected):.1%} of {len(detected)}, false alarms {np.mean(clean):.1%}"


def read_embeddings(run: Path, modality: str) -> Any:
    """Return the run's raw embeddings, in input order."""
    rows = pq.read_table(run / "embeddings").sort_by([("shard", "ascending"), ("row", "ascending")])
    return Space.load(run, modality).unwhiten(from_vector_column(rows[f"{modality}_embedding"])[0])


def read_norms(run: Path, modality: str, baseline_run: Path) -> Any:
    """Return the run's norms under the baseline's whitening, whichever reference it has."""
    if scanner.inspect(run).fingerprint == scanner.inspect(baseline_run).fingerprint:
        return read_score_files(run)[f"{modality}_norm"].drop_null().to_numpy()
    return Space.load(baseline_run, modality).norm(read_embeddings(run, modality))


def compare_precisions(work_directory: Path, options: argparse.Namespace) -> None:
    if not (work_directory / "truth.parquet").exists():
        generator_script = DATA_DIRECTORY.parent / "make_audit_set.py"
        subprocess.run(
            [sys.executable, generator_script, work_directory, "--seed", str(options.seed)],
            check=True,
        )
    truth = pq.read_table(work_directory / "truth.parquet").to_pylist()

    def fit_and_scan(precision: Any, device: Any, fit_precision: Any, fit_device: Any) -> Path:
        common_options: dict[str, Any] = {"model": options.model, "workers": 1, "quiet": True}
        name, run = f"{options.model}-{fit_precision}-{fit_device}", f"{precision}-{device}"
        scanner.fit(
            work_directory / "reference",
            work_directory / name,
            precision=fit_precision,
            device=fit_device,
            **common_options,
        )
        common_options |= {
            "reference": work_directory / name,
            "precision": precision,
            "device": device,
        }
        scanner.scan(
            [work_directory / "audit", DATA_DIRECTORY / "flickr"],
            work_directory / f"{name}-{run}",
            duplicates=False,
            **common_options,
        )
        return work_directory / f"{name}-{run}"

    baseline = ("float32", options.baseline_device)
    baseline_run = fit_and_scan(*baseline, *baseline)
    expected = read_reasons(baseline_run)
    print(f"{options.model}, float32: {format_audit_metrics(expected, truth)}", flush=True)
    for precision in options.precisions:
        candidate = (precision, options.device)
        actual = read_reasons(
            run := fit_and_scan(*candidate, *(candidate if precision == "fp8" else baseline))
        )
        changed = sum(bool(actual[key]) != bool(expected[key]) for key in expected)
        metrics = format_audit_metrics(actual, truth)
        print(f"{precision}: {metrics}; {changed} of {len(actual):,} flags changed")
        for modality in MODALITIES:
            result = compute_agreement(
                read_norms(run, modality, baseline_run),
                read_norms(baseline_run, modality, baseline_run),
            )
            print(f"  {modality}_norm: {result}", flush=True)
        if options.model == "ViT-L-14":  # fitted on more rows, and so not shrunk
            whitening = load_paper_reference().whitenings["image"]
            result = compute_agreement(
                *(whitening.compute_norms(read_embeddings(x, "image")) for x in (run, baseline_run))
            )
            print(f"  image_norm under the paper's whitening: {result}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ViT-B-32")
    parser.add_argument("--precisions", nargs="+", default=["auto", "int8", "fp8"])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--baseline-device", default="cpu")
    parser.add_argument("--seed", type=int, default=301)
    parser.add_argument("--work", type=Path, help="directory for the scans, which then resume")
    options = parser.parse_args()
    if not DATA_DIRECTORY.is_dir():
        sys.exit(MISSING_DATA_MESSAGE)
    with tempfile.TemporaryDirectory() as scratch_directory:
        compare_precisions(options.work or Path(scratch_directory), options)


if __name__ == "__main__":
    main()
