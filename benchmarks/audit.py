"""Recall and false alarms on planted defects, with default settings.

The benchmark data's make_audit_set.py plants the defects, and its score_audit.py scores them.
"""

import argparse
import io
import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from random import Random
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that it also runs as a script

import scanner
from benchmarks import unlisted
from benchmarks.baselines import DATA_DIRECTORY, MISSING_DATA_MESSAGE

Metrics = dict[str, float]
UNLISTED_ROW_COUNT = 15
EXPECTED_REASONS = {
    **{kind: f"image_{kind}" for kind in ("blurred", "noisy", "blocky", "upscaled", "washed_out")},
    **{kind: f"image_{kind}" for kind in ("watermarked", "placeholder", "sideways")},
    "dark": "image_too_dark",
    "truncated_file": "image_truncated",
    "empty_caption": "caption_empty",
    "file_name": "caption_file_name",
    "keyword_spam": "caption_keyword_spam",
    "shuffled_words": "caption_scrambled",
    "prose_caption": "caption_prose",
    "wrong_caption": "pair_mismatch",
    "exact_duplicate": "duplicate_exact",
    "near_duplicate": "duplicate_near",
}
AUDIT_SQL = "SELECT id, reasons FROM audit"
# W-CLIP's norms, each thresholded at 1% of the clean rows, plus the decode check and duplicates.
WCLIP_SQL = """
WITH thresholds AS (
  SELECT quantile_cont(image_norm, 0.99) AS image, quantile_cont(caption_norm, 0.99) AS text
  FROM scores JOIN '{truth}' USING (id) WHERE kind = 'clean'
)
SELECT id, list_concat(
  if(status <> 'ok' OR image_norm > image, ['image_'], []),
  if(caption_norm > text, ['caption_'], []),
  [reason FOR reason IN reasons IF reason LIKE 'duplicate%']
) AS reasons FROM audit, thresholds"""


def compute_recall(run: Path, truth: Path, sql: str = AUDIT_SQL) -> Metrics:
    """Return each kind's recall, their mean, and the false alarms."""
    lines = "".join(f"{json.dumps(row)}\n" for row in scanner.query(run, sql).to_pylist())
    command = [sys.executable, str(DATA_DIRECTORY.parent / "score_audit.py"), str(truth)]
    *kinds, totals = subprocess.check_output(command, input=lines, text=True).splitlines()
    recalls = {kind: float(rate.rstrip("%")) / 100 for kind, rate in map(str.split, kinds)}
    return recalls | dict(json.loads(totals))


def compute_naming_accuracy(run: Path, truth: Path) -> Metrics:
    """Return the fraction of detected rows whose first reason names their defect."""
    sql = f"""SELECT kind, reasons[1] AS name FROM audit JOIN '{truth}' USING (id)
              WHERE len([r FOR r IN reasons IF starts_with(r, side)]) > 0"""
    matches = defaultdict(list)
    for row in scanner.query(run, sql).to_pylist():
        if row["kind"] in EXPECTED_REASONS:
            for name in (row["kind"], "recall"):
                matches[name].append(row["name"] == EXPECTED_REASONS[row["kind"]])
    return {kind: statistics.fmean(hits) for kind, hits in matches.items()}


def write_unlisted(directory: Path, random: Random) -> None:
    """Add the unlisted defects to the audit set's clean rows. Their sources are its other rows."""
    truth = {row["id"]: row for row in pq.read_table(directory / "truth.parquet").to_pylist()}
    rows = pq.read_table(directory / "audit").to_pylist()

    def select_rows(*kinds: str) -> list[dict[str, Any]]:
        return [row for row in rows if truth[row["id"]]["kind"] in kinds]

    output_rows, truth_rows = (
        select_rows("clean"),
        [row for row in truth.values() if row["kind"] == "clean"],
    )
    clean_image_rows = select_rows(
        "file_name", "keyword_spam", "shuffled_words", "empty_caption", "prose_caption"
    )
    clean_caption_rows = select_rows("blurred", "noisy", "blocky", "upscaled", "dark", "sideways")
    for modality, kinds in (
        ("image_", unlisted.IMAGE_CORRUPTIONS),
        ("caption_", unlisted.CAPTION_CORRUPTIONS),
    ):
        for kind in kinds:
            for index, source in enumerate(random.sample(clean_image_rows, UNLISTED_ROW_COUNT)):
                row: dict[str, Any] = {"id": f"{kind}-{index}", "image": None, "caption": None}
                if modality == "image_":
                    image = Image.open(io.BytesIO(source["image"]))
                    unlisted.IMAGE_CORRUPTIONS[kind](image, random).save(
                        file := io.BytesIO(), "JPEG", quality=95
                    )
                    row["image"] = file.getvalue()
                else:
                    row["caption"] = unlisted.CAPTION_CORRUPTIONS[kind](
                        random.choice(clean_caption_rows)["caption"], random
                    )
                output_rows.append(row)
                truth_rows.append(
                    {"id": row["id"], "kind": kind, "side": modality, "case": row["id"]}
                )
    # A row has only its corrupted modality. A flag on the missing one is not counted as a hit.
    pq.write_table(pa.Table.from_pylist(output_rows), directory / "unlisted.parquet")
    pq.write_table(pa.Table.from_pylist(truth_rows), directory / "unlisted-truth.parquet")


def write_generated(directory: Path, random: Random) -> None:
    """Split the generated images by prompt: half for `--fault`, and half mixed with clean rows."""
    rows = pq.read_table(
        DATA_DIRECTORY / "generated", columns=["id", "image", "caption"]
    ).to_pylist()
    prompts = sorted({row["caption"] for row in rows})
    training_prompts = set(random.sample(prompts, len(prompts) // 2))
    held_out = [row for row in rows if row["caption"] not in training_prompts]
    truth_rows = [
        row
        for row in pq.read_table(directory / "truth.parquet").to_pylist()
        if row["kind"] == "clean"
    ]
    ids = {row["id"] for row in truth_rows}
    clean = [row for row in pq.read_table(directory / "audit").to_pylist() if row["id"] in ids]
    truth_rows += [
        {"id": r["id"], "kind": "generated", "side": "image_", "case": r["id"]} for r in held_out
    ]
    tables = {
        "examples": [row for row in rows if row["caption"] in training_prompts],
        "generated": clean + held_out,
        "generated-truth": truth_rows,
    }
    for name, table in tables.items():
        pq.write_table(pa.Table.from_pylist(table), directory / f"{name}.parquet")


def run_cases(
    directory: Path, seed: int, cases: list[str], options: dict[str, Any]
) -> dict[str, Metrics]:
    generator_script = DATA_DIRECTORY.parent / "make_audit_set.py"
    subprocess.run([sys.executable, generator_script, directory, "--seed", str(seed)], check=True)
    truth, clean, metrics = directory / "truth.parquet", directory / "reference", {}
    common_options: dict[str, Any] = options | {"quiet": True}

    def scan_dataset(data: str, reference: str) -> Path:
        run = directory / f"run-{Path(data).stem}"
        scanner.scan(directory / data, run, reference=directory / reference, **common_options)
        return run

    if "reference" in cases or "unlisted" in cases:
        scanner.fit(clean, directory / "fitted", **common_options)
    if "reference" in cases:
        run = scan_dataset("audit", "fitted")
        metrics["clean reference"] = compute_recall(run, truth)
        metrics["correct reason"] = compute_naming_accuracy(run, truth)
        metrics["W-CLIP"] = compute_recall(run, truth, WCLIP_SQL.format(truth=truth))
    if "none" in cases:
        scanner.scan([clean, directory / "audit"], directory / "run-both", **common_options)
        metrics["no reference"] = compute_recall(directory / "run-both", truth)
    if "unlisted" in cases:
        write_unlisted(directory, Random(seed))
        run = scan_dataset("unlisted.parquet", "fitted")
        metrics["unlisted"] = compute_recall(run, directory / "unlisted-truth.parquet")
    if "fault" in cases:
        write_generated(directory, Random(seed))
        faults = {"generated": directory / "examples.parquet"}
        scanner.fit(clean, directory / "fitted-with-examples", faults=faults, **common_options)
        run = scan_dataset("generated.parquet", "fitted-with-examples")
        metrics["--fault"] = compute_recall(run, directory / "generated-truth.parquet")
    return metrics


def main() -> None:
    cases = ["reference", "none", "unlisted", "fault"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[201, 202, 203])
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--model", default="ViT-B-32")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--out", type=Path, help="keep each seed's sets and runs in OUT/SEED")
    options = parser.parse_args()
    scan_options = {"model": options.model, "precision": options.precision}
    if not DATA_DIRECTORY.is_dir():
        sys.exit(MISSING_DATA_MESSAGE)
    results = []
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as directory:
            seed_directory = Path(options.out or directory, str(seed))
            results.append(run_cases(seed_directory, seed, options.cases, scan_options))
        for case, metrics in results[-1].items():
            totals = {name: metrics[name] for name in ("recall", "false_alarms") if name in metrics}
            print(f"seed {seed}, {case}: {totals}", flush=True)

    sorted_kinds = sorted(
        {kind for metrics in results[0].values() for kind in metrics},
        key=lambda kind: (
            kind in ("recall", "false_alarms"),
            kind in unlisted.IMAGE_CORRUPTIONS | unlisted.CAPTION_CORRUPTIONS,
            kind,
        ),
    )
    print(f"\n{'mean of the seeds':18}" + "".join(f"{case:>18}" for case in results[0]))
    for kind in sorted_kinds:
        rates = ([r[case][kind] for r in results if kind in r[case]] for case in results[0])
        cells = (f"{statistics.fmean(values):.1%}" if values else "" for values in rates)
        print(f"{kind:18}" + "".join(f"{cell:>18}" for cell in cells))


if __name__ == "__main__":
    main()
