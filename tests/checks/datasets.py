"""Synthetic datasets that several tests of the checks share."""

from random import Random

import numpy as np
import pyarrow as pa
import torch
from torch.nn.functional import normalize

from scanner.checks.class_names import ClassList
from scanner.checks.class_prompts import PROMPT_TEMPLATES, ClassEmbeddings
from scanner.checks.features import RawFeatures
from scanner.checks.inputs import FeatureBatch
from scanner.checks.metrics.label_errors import fit_label_model
from scanner.checks.metrics.runner import MetricRunner
from scanner.checks.runner import compute_findings
from scanner.checks.tensors import add_prefix, to_float64
from scanner.checks.training import build_strided_bank, train_checks
from scanner.models.families import CLIP_LOGIT_SCALE
from scanner.models.weights import PINNED_MODELS
from scanner.scorers.columns import SCORED_FEATURES
from tests.support import WORDS, make_rows


def make_distinct_rows(seeds):
    """Return rows whose captions never repeat, so that only statistical checks can flag them."""
    captions = [" ".join(Random(seed).choices(WORDS, k=8)) for seed in seeds]
    return make_rows(seeds).set_column(2, "caption", pa.array(captions))


def make_correlated_vectors(row_count, size=12):
    rng = np.random.default_rng(0)
    return rng.normal(size=(row_count, size)) @ rng.normal(size=(size, size)) + 3


class SyntheticEmbeddings:
    """Image embeddings around 2,020 concepts: 20 classes, and then 2,000 candidate prompts."""

    classes = ClassList(tuple(f"class {index}" for index in range(20)))

    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)
        # All concepts share a large component, as CLIP's embeddings do.
        self.concepts = self.add_noise(torch.zeros(2020, 64), 1) + 0.3
        prompts = self.concepts[:20].expand(len(PROMPT_TEMPLATES), -1, -1).numpy()
        nouns, adjectives = self.concepts[20:].chunk(2)
        candidates = {"nouns": nouns.numpy(), "adjectives": adjectives.numpy()}
        self.class_embeddings = ClassEmbeddings(prompts, candidates)

    def add_noise(self, vectors, noise_norm):
        noise = normalize(torch.randn(vectors.shape, generator=self.generator))
        return vectors + noise_norm * noise

    def make_batch(self, concept_indices, labels, **other_columns):
        row_count = len(concept_indices)
        columns = {
            "image_embedding": self.add_noise(self.concepts[concept_indices], 1.2).tolist(),
            "image_digest": torch.randint(2**62, (row_count,), generator=self.generator).tolist(),
            "label": [None if label is None else str(int(label)) for label in labels],
            **other_columns,
        }
        constants = {"status": "ok", "width": 99, "height": 99, "darkest": 0, "brightest": 255}
        constants["expects_caption"] = False
        columns |= {name: [value] * row_count for name, value in constants.items()}
        arrays = [columns.get(name, [None] * row_count) for name in SCORED_FEATURES.names]
        features = RawFeatures.from_table(
            pa.table(arrays, schema=SCORED_FEATURES), torch.device("cpu")
        )
        return FeatureBatch(features, self.classes)

    def train_checks(self, batch):
        return train_checks(
            batch,
            [],
            self.class_embeddings,
            is_trusted=False,
            build_bank=build_strided_bank,
            model=PINNED_MODELS["ViT-B-32"],
        )

    def fit_params(self, batch):
        return to_float64(self.train_checks(batch).params) | self.fit_label_params(batch)

    def fit_label_params(self, batch, *, has_names=True, is_trusted=False):
        embeddings = normalize(self.concepts[:20]) if has_names else None
        images = batch.modalities["image"]
        fit = fit_label_model(
            images,
            batch.labels_N,
            20,
            embeddings,
            is_trusted=is_trusted,
            logit_scale=CLIP_LOGIT_SCALE,
        )
        params = add_prefix("label_model", fit.metric_params)
        return to_float64(params | add_prefix("pair_label_error", fit.check_params))


def compute_flagged_fraction(params, batch, reason=""):
    """Return the fraction of rows with `reason`, or any reason, at a false-alarm rate of 0.02."""
    metrics = MetricRunner(params).compute_metrics(batch)
    rows = compute_findings(params, batch, metrics)["findings"].to_pylist()
    return np.mean(
        [
            any(finding["p_value"] <= 0.02 and reason in finding["reason"] for finding in findings)
            for findings in rows
        ]
    )
