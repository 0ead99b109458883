"""Out-of-distribution detection: FPR95, AUROC, AUPR and precision-recall plots for each score.

A set is a directory of Parquet shards or of image files. The defaults are substitutes for the
standard sets.
FPR95 is the fraction of out-of-distribution rows under the test set's 95th percentile. AUPR
takes the out-of-distribution rows as the positives.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.metrics import average_precision_score, precision_recall_curve, roc_auc_score
from torch.nn.functional import normalize

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that it also runs as a script

import scanner
from benchmarks.baselines import DATA_DIRECTORY
from scanner.checks.reference.store import Reference
from scanner.schema import from_vector_column
from scanner.storage.location import Location

Values = NDArray[np.float64]
Scores = dict[str, list[Values]]  # by method: the test set's and then each OOD set's
NEIGHBOR_RANK = 10
ROW_SUBSETS = {
    "all rows": slice(None),
    "even rows": slice(0, None, 2),
    "odd rows": slice(1, None, 2),
}


def compute_fpr95(in_distribution: Values, out_of_distribution: Values) -> float:
    return float((out_of_distribution <= np.quantile(in_distribution, 0.95)).mean())


def build_labeled_scores(
    in_distribution: Values, out_of_distribution: Values
) -> tuple[NDArray[np.bool_], Values]:
    scores = np.concatenate([in_distribution, out_of_distribution])
    return np.arange(len(scores)) >= len(in_distribution), scores


METRICS = {
    "FPR95": compute_fpr95,
    "AUROC": lambda *sets: float(roc_auc_score(*build_labeled_scores(*sets))),
    "AUPR": lambda *sets: float(average_precision_score(*build_labeled_scores(*sets))),
}


def read_column(run: Path, sql: str, view: str = "scores") -> pa.ChunkedArray:
    """Return one value for each usable image, in order."""
    source = "scores" if view == "scores" else f"scores JOIN {view} USING (shard, row)"
    query = f"SELECT {sql} FROM {source} WHERE status = 'ok' ORDER BY shard, row"
    return scanner.query(run, query).column(0)


def read_raw_embeddings(run: Path) -> NDArray[np.float32]:
    whitening = Reference.load(Location.parse(run / "reference")).whitenings["image"]
    whitened = from_vector_column(read_column(run, "image_embedding", "embeddings"))[0]
    return np.asarray(whitened @ np.linalg.inv(whitening.matrix) + whitening.mean, np.float32)


def read_unit_embeddings(run: Path) -> torch.Tensor:
    return normalize(torch.from_numpy(read_raw_embeddings(run)))


def compute_knn_distances(bank: torch.Tensor, run: Path) -> Values:
    """Sun et al. (2022): the distance from the unit embedding to its k-th nearest."""
    chunks = read_unit_embeddings(run).split(256)
    cosines = torch.cat([(chunk @ bank.T).topk(NEIGHBOR_RANK).values[:, -1] for chunk in chunks])
    return (2 - 2 * cosines).sqrt().double().numpy()


def compute_scores(options: argparse.Namespace, scratch_directory: Path) -> Scores:
    fit, sets = options.fit, [options.test, *options.ood]
    common_options: dict[str, Any] = {"model": options.model, "duplicates": False}

    def scan_sets(name: str, reference: Path, **scan_options: Any) -> list[Path]:
        runs = [scratch_directory / f"{name}-{index}" for index in range(len(sets))]
        for data, run in zip(sets, runs, strict=True):
            scanner.scan(
                data, run, reference=reference, quiet=True, **common_options, **scan_options
            )
        return runs

    def read_columns(runs: list[Path], sql: str) -> list[Values]:
        return [read_column(run, sql).to_numpy() for run in runs]

    scanner.scan(fit, scratch_directory / "fit", classes=options.classes, **common_options)
    runs, bank = (
        scan_sets("clip", scratch_directory / "fit/reference"),
        read_unit_embeddings(scratch_directory / "fit"),
    )
    scores = {
        "MCM": read_columns(runs, "-mcm"),
        "kNN": [compute_knn_distances(bank, run) for run in runs],
        "W-CLIP": read_columns(runs, "image_norm"),
        "negative labels": read_columns(runs, "negative_score"),
        "clip latent": read_columns(runs, "recon_error"),
        "ood_score": read_columns(runs, "ood_score"),
    }
    fit_options: dict[str, Any] = {"model": options.model, "epochs": options.epochs}
    if options.pixels:
        scanner.fit(fit, scratch_directory / "pixels", latent="pixels", **fit_options)
        runs = scan_sets("pixels", scratch_directory / "pixels")
        scores["ood_score, no classes"] = read_columns(
            runs, "ood_score"
        )  # the latent does not change it
        scores["pixels latent"] = read_columns(runs, "recon_error")
    if options.sd_model:
        fit_options["sd_model"] = options.sd_model
        scanner.fit(fit, scratch_directory / "stable", latent="stable-diffusion", **fit_options)
        runs = scan_sets("stable", scratch_directory / "stable", sd_rows="all")
        scores["stable-diffusion latent"] = read_columns(runs, "sd_recon_error")
    return scores


def print_tables(scores: Scores, names: list[str], excluded_names: list[str]) -> None:
    is_included = [name not in excluded_names for name in names]
    headings = [*names, "mean", *["mean of all"] * (not all(is_included))]
    for subset, rows in ROW_SUBSETS.items():
        for metric, function in METRICS.items():
            print(f"\n{f'{metric}, {subset}':24}" + "".join(f"{name:>13}" for name in headings))
            for method, (in_distribution, *out_of_distribution) in scores.items():
                values = np.array(
                    [
                        100 * function(in_distribution[rows], other[rows])
                        for other in out_of_distribution
                    ]
                )
                cells = [*values, values[is_included].mean(), values.mean()][: len(headings)]
                print(f"{method:24}" + "".join(f"{cell:13.1f}" for cell in cells))


def plot_curves(scores: Scores, names: list[str], file: Path) -> None:
    figure = Figure(figsize=(4 * len(names) + 2, 4), layout="constrained")
    axes = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    for index, (axis, name) in enumerate(zip(axes, names, strict=True)):
        for method, (in_distribution, *out_of_distribution) in scores.items():
            precision, recall, _ = precision_recall_curve(
                *build_labeled_scores(in_distribution, out_of_distribution[index])
            )
            axis.plot(recall, precision, label=method, linewidth=2 if method == "ood_score" else 1)
        axis.set(title=name, xlabel="recall", ylim=(0, 1.02))
    axes[0].set_ylabel("precision")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(file)


def main(arguments: list[str] | None = None) -> None:
    default_sets = [
        DATA_DIRECTORY / name for name in ("textures", "plants", "scenes", "renditions")
    ]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", type=Path, default=DATA_DIRECTORY / "imagenet-fit")
    parser.add_argument("--test", type=Path, default=DATA_DIRECTORY / "imagenet-test")
    parser.add_argument("--ood", type=Path, nargs="+", default=default_sets)
    parser.add_argument("--classes", type=Path, default=DATA_DIRECTORY / "imagenet-classes.txt")
    parser.add_argument("--model", default="ViT-B-16")
    parser.add_argument("--pixels", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--sd-model", help="Stable Diffusion's hub name or directory")
    parser.add_argument("--epochs", type=int, help="of the pixels and stable-diffusion latents")
    parser.add_argument("--plot", type=Path, default=Path("precision-recall.png"))
    options = parser.parse_args(arguments)
    for path in (options.fit, options.test, options.classes, *options.ood):
        if not path.exists():
            sys.exit(f"{path} does not exist. Name your own sets, or set SHARDSCAN_SHARED.")
    try:
        with tempfile.TemporaryDirectory() as directory:
            scores = compute_scores(options, Path(directory))
    except scanner.ShardscanError as error:
        sys.exit(str(error))
    names = [directory.name for directory in options.ood]
    # Renditions show the same classes, so the published tables exclude them from the mean.
    print_tables(scores, names, ["renditions"] if options.ood is default_sets else [])
    plot_curves(scores, names, options.plot)
    print(f"\nWrote {options.plot}.")


if __name__ == "__main__":
    main()
