"""Real defects with default options, beside CleanVision and cleanlab.

The benchmark data's score_real.py scans each set and prints the figures. The peers are not
dependencies: `pip install cleanvision cleanlab`.
"""

import argparse
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray
from sklearn.metrics import average_precision_score

import scanner
from benchmarks.baselines import DATA_DIRECTORY, MISSING_DATA_MESSAGE
from benchmarks.peers.cleanlab_labels import find_cleanlab_issues
from scanner.geometry import Space

REAL_DIRECTORY = DATA_DIRECTORY / "real"
CASES = ("blur", "watermarks", "web", "labels", "languages", "small-sets")


def format_rates(is_flagged: NDArray[np.bool_], is_defective: NDArray[np.bool_]) -> str:
    """Return the recall and the false-alarm rate."""
    return f"{is_flagged[is_defective].mean():.1%} on {is_flagged[~is_defective].mean():.1%}"


def measure_cleanvision(name: str, clean_truth: str, issue_types: list[str]) -> str:
    """Return the rates of CleanVision's default flags, of any of `issue_types`, on one set."""
    table = pq.read_table(REAL_DIRECTORY / f"{name}.parquet")
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{index}.jpg") for index in range(len(table))]
        for path, file in zip(paths, table["image"].to_pylist(), strict=True):
            path.write_bytes(file)
        lab = import_module("cleanvision").Imagelab(filepaths=[*map(str, paths)], verbose=False)
        lab.find_issues({issue_type: {} for issue_type in issue_types}, n_jobs=1, verbose=False)
    flags = lab.issues.loc[[*map(str, paths)], [f"is_{name}_issue" for name in issue_types]]
    return format_rates(flags.to_numpy().any(1), table["truth"].to_numpy() != clean_truth)


def measure_cleanlab(run: Path) -> str:
    """Return cleanlab's figures on the raw embeddings of the run of the set `labels`."""
    table = pq.read_table(REAL_DIRECTORY / "labels.parquet")
    is_wrong = table["label"].to_numpy() != table["truth"].to_numpy()
    column = scanner.query(run, "SELECT image_embedding FROM embeddings ORDER BY row").column(0)
    embeddings = Space.load(run / "reference").unwhiten(np.stack(column.to_numpy()))
    scores, is_flagged = find_cleanlab_issues(embeddings, table["label"].to_numpy())
    is_highest = scores > np.quantile(scores[~is_wrong], 0.98)
    return (
        f"{format_rates(is_flagged, is_wrong)} by default, {format_rates(is_highest, is_wrong)}; "
        f"average precision {average_precision_score(is_wrong, scores):.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="keeps the runs; empty it after a change")
    directory = parser.parse_args().directory
    if not REAL_DIRECTORY.is_dir():
        sys.exit(MISSING_DATA_MESSAGE)
    script = DATA_DIRECTORY.parent / "score_real.py"
    result = subprocess.run([sys.executable, script, REAL_DIRECTORY, directory, *CASES])
    print("CleanVision, blur:", measure_cleanvision("blur", "sharp", ["blurry"]))
    print("cleanlab, labels:", measure_cleanlab(directory / "labels"))
    sys.exit(result.returncode)


if __name__ == "__main__":
    main()
