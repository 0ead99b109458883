"""The W-CLIP paper's figures (Betser, Levi and Gilboa, arXiv 2505.06934) beside ours.

The second part holds the experiments on what the differences come from.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq
import torch
from scipy.stats import kurtosis, pearsonr, sem
from sklearn.metrics import roc_auc_score

from benchmarks.baselines import DATA_DIRECTORY, MISSING_DATA_MESSAGE, load_paper_reference
from benchmarks.ood import build_labeled_scores
from benchmarks.wclip_sets import NOISE_LEVELS, EmbeddingCache, load_text_sets
from scanner.analysis.wclip.slerp_metrics import compute_image_metrics
from scanner.checks.reference.diagnostics import ANDERSON_DARLING_CRITICAL_VALUE
from scanner.checks.reference.normality import (
    compute_anderson_darling,
    compute_diagnostics,
    run_test_per_feature,
)
from scanner.checks.reference.whitening import Whitening
from scanner.data.decoding.decoder import decode_image
from scanner.geometry import Space
from scanner.schema import Floats, Status
from scanner.utils.hashing import compute_digest

GPT2, GPT2_BATCH_SIZE = "openai-community/gpt2", 32
TOLERANCE = 0.05
NORMALITY = (
    "Anderson-Darling mean",
    "Anderson-Darling pass rate",
    "D'Agostino-Pearson mean",
    "D'Agostino-Pearson pass rate",
    "norm, mean",
    "norm, standard deviation",
)
PAPER_NORMALITY = {
    "image": (0.489, 0.983, 0.362, 0.993, 27.43, 3.94),
    "caption": (0.593, 0.901, 0.257, 0.992, 28.49, 5.72),
}
PAPER_CORRELATIONS = {"image": (0.69, 0.77), "caption": (0.74, 0.88)}  # of COCO, and of Flickr8k
PAPER_AUCS = {"prose": (0.999, 0.80), "no nouns": (0.94, 0.43)}  # of W-CLIP, and of GPT-2
PAPER_IMAGE_METRICS = {"total_variation": 222.3, "entropy": 7.3, "saturated": 0.042}
SHUFFLE_COUNT = 10  # the first is that of `inspect`

Sets = dict[str, Floats]
Row = Sequence[object]


class ModalityData(NamedTuple):
    """Raw embeddings, with our whitening of their COCO set and the authors' of theirs."""

    sets: Sets
    ours: Space
    authors: Space

    @property
    def spaces(self) -> tuple[Space, Space]:
        return self.ours, self.authors


def fit_space(embeddings_ND: Floats, *, shrink: bool | None = None) -> Space:
    whitening = Whitening.fit(embeddings_ND, shrink=shrink)
    assert whitening
    return Space(whitening)


def compute_normality(embeddings_ND: Floats, space: Space) -> tuple[float, ...]:
    result = compute_diagnostics(embeddings_ND, space.whitening)
    return (
        result.anderson_darling.mean,
        result.anderson_darling_pass_rate,
        result.dagostino_pearson.mean,
        result.dagostino_pearson_pass_rate,
        result.norms.mean,
        result.norms.std,
    )


def compute_auc(typical: Floats, atypical: Floats) -> float:
    """Return the chance that one of the first log-likelihoods is above one of the second."""
    return float(roc_auc_score(*build_labeled_scores(atypical, typical)))


def compute_separation(space: Space, typical_ND: Floats, atypical_ND: Floats) -> float:
    return compute_auc(space.log_likelihood(typical_ND), space.log_likelihood(atypical_ND))


def compute_correlation(embeddings_ND: Floats, *spaces: Space) -> float:
    return float(pearsonr(*(space.log_likelihood(embeddings_ND) for space in spaces)).statistic)


@torch.inference_mode()
def compute_gpt2_likelihoods(sentences: list[str], work_directory: Path) -> Sets:
    """Return log-likelihoods, summed over tokens and averaged. They are cached on disk."""
    if not (cache_file := work_directory / f"gpt2-{compute_digest(sentences)}.json").exists():
        from transformers import AutoModelForCausalLM, AutoTokenizer

        tokenizer: Any = AutoTokenizer.from_pretrained(GPT2)
        model = AutoModelForCausalLM.from_pretrained(GPT2)
        tokens = [[tokenizer.bos_token_id, *ids] for ids in tokenizer(sentences)["input_ids"]]
        lengths, means = torch.tensor([*map(len, tokens)]), torch.empty(len(tokens))
        for length in lengths.unique():  # batches of one length need no padding
            for rows in (lengths == length).nonzero().flatten().split(GPT2_BATCH_SIZE):
                ids = torch.tensor([tokens[row] for row in rows])
                logits = model(ids[:, :-1]).logits.log_softmax(-1)
                means[rows] = logits.gather(-1, ids[:, 1:, None]).mean((1, 2))
        cache_file.write_text(json.dumps([means.tolist(), (lengths - 1).tolist()]))
    means_N, tokens_N = np.array(json.loads(cache_file.read_text()))
    return {"GPT-2's sum": means_N * tokens_N, "GPT-2's mean": means_N}


def compare_with_paper(modalities: dict[str, ModalityData], gpt2: dict[str, Sets]) -> Iterator[Row]:
    def build_row(claim: str, paper: float, ours: float, authors: float | None = None) -> Row:
        deviation = ours / paper - 1
        return (
            claim,
            paper,
            ours,
            f"{deviation:+z.1%}{'' if abs(deviation) <= TOLERANCE else ' miss'}",
            authors,
        )

    for name, modality in modalities.items():
        columns = [compute_normality(modality.sets["coco"], space) for space in modality.spaces]
        for claim, *values in zip(NORMALITY, PAPER_NORMALITY[name], *columns, strict=True):
            yield build_row(f"{name.capitalize()}s: {claim}", *values)
    captions = modalities["caption"].sets
    for name, (w_clip, gpt2_auc) in PAPER_AUCS.items():
        aucs = [
            compute_separation(x, captions["other"], captions[name])
            for x in modalities["caption"].spaces
        ]
        yield build_row(f"AUC against {name}", w_clip, *aucs)
        for aggregation, likelihoods in gpt2[name].items():
            yield build_row(
                f"AUC against {name}, {aggregation}",
                gpt2_auc,
                compute_auc(gpt2["other"][aggregation], likelihoods),
            )
    for name, modality in modalities.items():
        flickr = fit_space(modality.sets["flickr"])
        for tested, paper in zip(("coco", "flickr"), PAPER_CORRELATIONS[name], strict=True):
            result = [
                compute_correlation(modality.sets[tested], space, flickr)
                for space in modality.spaces
            ]
            yield build_row(f"{name.capitalize()}s of {tested}: correlation", paper, *result)
    images = map(decode_image, pq.read_table(DATA_DIRECTORY / "coco-full")["image"].to_pylist())
    image_metrics = [
        compute_image_metrics(image) for image in images if not isinstance(image, Status)
    ]
    for name, paper in PAPER_IMAGE_METRICS.items():
        values = [getattr(result, name) for result in image_metrics]
        label = f"Real photos: {name.replace('_', ' ')} (standard error {sem(values):.1g})"
        yield build_row(label, paper, float(np.mean(values)))


def compare_likelihoods(modalities: dict[str, ModalityData]) -> Iterator[Row]:
    """Yield the mean norms of two sets, and how often the second's row is the less likely."""
    noise = ["imagenet-test", *(f"noise {level}" for level in NOISE_LEVELS)]
    paired = [("image", *pair) for pair in (("originals", "shrunk"), *pairwise(noise))]
    paired += [("caption", "plain", edit) for edit in ("named", "placed", "padded")]
    unpaired = [
        ("image", photos, other)
        for other in ("renditions", "generated")
        for photos in ("imagenet-test", "flickr")
    ]
    for name, *pair in (*paired, *unpaired):
        cells: list[object] = [" → ".join(pair)]
        for space in modalities[name].spaces:
            first, second = (space.norm(modalities[name].sets[key]) for key in pair)
            fraction = (
                (second > first).mean() if (name, *pair) in paired else compute_auc(second, first)
            )
            cells += [f"{first.mean():.1f} → {second.mean():.1f}", f"{fraction:.0%}"]
        yield cells


def correlate_with_length(
    modality: ModalityData, sentences: list[str], gpt2: Sets
) -> Iterator[Row]:
    words = [len(sentence.split()) for sentence in sentences]
    likelihoods = {
        "W-CLIP": modality.ours.log_likelihood(modality.sets["other"]),
        "W-CLIP, authors' whitening": modality.authors.log_likelihood(modality.sets["other"]),
        **gpt2,
    }
    for name, values in likelihoods.items():
        yield name, float(pearsonr(words, values).statistic)


def tabulate_by_prose_length(prose: list[str], gpt2: dict[str, Sets]) -> Iterator[Row]:
    words_N = np.array([len(sentence.split()) for sentence in prose])
    for part in np.array_split(words_N.argsort(kind="stable"), 3):
        result = compute_auc(gpt2["other"]["GPT-2's sum"], gpt2["prose"]["GPT-2's sum"][part])
        yield f"{words_N[part].min()} to {words_N[part].max()}", result


def tabulate_by_sample_size(modalities: dict[str, ModalityData]) -> Iterator[Row]:
    """Yield the normality statistics for smaller samples, without shrinkage."""
    for name, modality in modalities.items():
        coco = np.random.default_rng(0).permutation(modality.sets["coco"])
        for rows in sorted({n for n in (1_000, 1_500, 2_400, len(coco)) if n <= len(coco)}):
            yield (
                f"{rows:,} {name}s",
                *compute_normality(coco[:rows], fit_space(coco[:rows], shrink=False)),
            )


def tabulate_by_whitening_set(modalities: dict[str, ModalityData]) -> Iterator[Row]:
    """Yield the correlations for subsets of Flickr8k, and for subsets of COCO instead."""
    for name, modality in modalities.items():
        coco, flickr = (
            np.random.default_rng(0).permutation(modality.sets["coco"]),
            modality.sets["flickr"],
        )
        splits = [("Flickr8k", flickr[: len(flickr) // divisor], coco) for divisor in (4, 2, 1)]
        splits += [("COCO", coco[:rows], coco[rows:]) for rows in (len(flickr), len(coco) // 2)]
        for source, other, rest in splits:
            spaces = fit_space(other), fit_space(rest)
            label = f"{len(other):,} {name}s of {source}"
            yield label, compute_correlation(rest, *spaces), compute_correlation(other, *spaces)


def tabulate_by_feature_rank(whitened_ND: Floats) -> Iterator[Row]:
    """Yield Anderson-Darling pass rates by feature rank, with their range over shuffles."""
    shuffles = (
        np.random.default_rng(seed).permutation(whitened_ND) for seed in range(SHUFFLE_COUNT)
    )
    statistics_SD = np.array(
        [run_test_per_feature(compute_anderson_darling, rows_ND) for rows_ND in shuffles]
    )
    passes_SD = statistics_SD < ANDERSON_DARLING_CRITICAL_VALUE
    size, kurtosis_D = whitened_ND.shape[1], kurtosis(whitened_ND)
    for start, stop in ((0, size), *pairwise((0, 16, size - 96, size))):
        rates_S = passes_SD[:, start:stop].mean(axis=1)
        span = f"{rates_S.min():.3f} to {rates_S.max():.3f}"
        yield f"{start + 1} to {stop}", rates_S[0], span, np.median(kurtosis_D[start:stop])


def print_table(header: Sequence[str], rows: Iterator[Row]) -> None:
    def format_cell(value: object) -> str:
        if isinstance(value, float):
            return f"{value:.3f}" if abs(value) < 1 else f"{value:.2f}"
        return "" if value is None else str(value)

    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(format_cell, row))} |", flush=True)
    print()


def print_report(
    images: Sets, captions: Sets, sentences: dict[str, list[str]], work_directory: Path
) -> None:
    expected = pq.read_table(DATA_DIRECTORY / "wclip-paper/coco-full-expected.parquet")
    originals = np.array(expected["image_embedding"].to_pylist())  # of COCO's first rows
    images = images | {"originals": originals, "shrunk": images["coco"][: len(originals)]}
    modalities = {
        name: ModalityData(
            sets, fit_space(sets["coco"]), Space(load_paper_reference().whitenings[name])
        )
        for name, sets in (("image", images), ("caption", captions))
    }
    gpt2 = {
        name: compute_gpt2_likelihoods(sentences[name], work_directory)
        for name in ("other", *PAPER_AUCS)
    }
    print_table(
        ["Figure", "Paper", "Ours", "Off by", "Authors' whitening"],
        compare_with_paper(modalities, gpt2),
    )
    print_table(
        ["Sets", "Norms", "Less likely", "Authors'", "Less likely"], compare_likelihoods(modalities)
    )
    by_length = correlate_with_length(modalities["caption"], sentences["other"], gpt2["other"])
    print_table(["Log-likelihood", "Correlation with words"], by_length)
    print_table(
        ["Words of prose", "AUC of GPT-2's sum"], tabulate_by_prose_length(sentences["prose"], gpt2)
    )
    print_table(["Fitted on", *NORMALITY], tabulate_by_sample_size(modalities))
    print_table(
        ["The other set", "Correlation on COCO", "On itself"], tabulate_by_whitening_set(modalities)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, help="directory for the scans, which then resume")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    if not DATA_DIRECTORY.is_dir():
        sys.exit(MISSING_DATA_MESSAGE)
    with tempfile.TemporaryDirectory() as scratch_directory:
        work_directory, sentences = options.work or Path(scratch_directory), load_text_sets()
        embeddings = EmbeddingCache(work_directory, options.device)
        print_report(
            embeddings.embed_images(),
            embeddings.embed_captions(sentences),
            sentences,
            work_directory,
        )
        header = ["ViT-B-32's image features", "Pass rate", "Over shuffles", "Excess kurtosis"]
        print_table(header, tabulate_by_feature_rank(embeddings.embed_with_default_model()))


if __name__ == "__main__":
    main()
