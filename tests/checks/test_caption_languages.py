"""The caption and pair checks apply only to the languages that they hold for."""

import numpy as np
import pyarrow as pa
import pytest
import torch

from scanner.checks.caption_reasons import confirm_caption_reason
from scanner.checks.features import RawFeatures
from scanner.checks.inputs import FeatureBatch
from scanner.checks.methods.pair import PairMismatchCheck
from scanner.checks.runner import build_check_inputs, compute_findings
from scanner.checks.tensors import select_by_prefix, to_float64
from scanner.checks.training import CorruptedExamples, build_strided_bank, train_checks
from scanner.models.weights import PINNED_MODELS
from scanner.scorers.columns import SCORED_FEATURES
from tests.checks.datasets import compute_flagged_fraction

SIZE = 32
# Each language shifts the caption embedding along its own axis. None is gibberish.
AXES = {"en": 0, "de": 1, "ru": 2, None: 3, "mi": 2}
PROSE_AXIS = 4
UNREADABLE_LANGUAGE = "ru"  # its embeddings are unrelated to the images


@pytest.fixture(autouse=True)
def _skip_denoiser_training(monkeypatch):
    monkeypatch.setattr("scanner.checks.training.fit_metrics", lambda *arguments: {})


def load_batch(rows):
    table = pa.Table.from_pylist(rows, SCORED_FEATURES)
    return FeatureBatch(RawFeatures.from_table(table, torch.device("cpu")))


def make_batch(row_counts, seed=0, *, is_mismatched=False, is_prose=False):
    rng, rows = np.random.default_rng(seed), []
    for language, row_count in row_counts.items():
        for _ in range(row_count):
            image, unrelated, noise = rng.normal(size=(3, SIZE))
            caption = unrelated if is_mismatched or language == UNREADABLE_LANGUAGE else image
            caption = caption + 0.3 * noise
            caption[: PROSE_AXIS + 1] *= 0.1
            caption[AXES[language]] += 4
            caption[PROSE_AXIS] += 4 * is_prose
            rows.append(
                {"status": "ok", "width": 200, "height": 200, "darkest": 0, "brightest": 255}
                | {"caption": f"text {rng.random()}", "language": language}
                | {"image_digest": rng.integers(2**62), "image_embedding": image}
                | {"caption_embedding": caption}
            )
    return load_batch(rows)


def fit_params(row_counts, model_name="ViT-B-32"):
    prose = make_batch(row_counts, is_prose=True).modalities["caption"]
    examples = [CorruptedExamples("caption_prose", prose, torch.arange(len(prose.present_N)))]
    result = train_checks(
        make_batch(row_counts),
        examples,
        None,
        is_trusted=False,
        build_bank=build_strided_bank,
        model=PINNED_MODELS[model_name],
    )
    return to_float64(result.params)


def get_caption_reasons(params, batch):
    rows = compute_findings(params, batch, {})["findings"].to_pylist()
    reasons = {row[0]["reason"] for row in rows if row and row[0]["p_value"] <= 0.02}
    return {reason for reason in reasons if reason.startswith("caption_")}


@pytest.mark.parametrize(
    ("row_counts", "covered_languages", "pair_languages"),
    [
        ({"en": 400, "de": 20}, {"en"}, {"en"}),
        ({"de": 400, "en": 20}, {"de"}, {"de"}),
        ({"ru": 400}, {"ru"}, set()),
        ({"en": 200, "ru": 200, "de": 20}, {"en", "ru"}, {"en"}),
    ],
)
def test_only_frequent_languages_are_checked(row_counts, covered_languages, pair_languages):
    params = fit_params(row_counts)
    assert compute_flagged_fraction(params, make_batch({None: 20}, 1), "caption_") == 1
    for language in ("en", "de", "ru"):
        assert compute_flagged_fraction(params, make_batch({language: 100}, 1)) <= 0.1
        mismatched = make_batch({language: 50}, 2, is_mismatched=True)
        recall = compute_flagged_fraction(params, mismatched, "pair_")
        assert recall > 0.8 if language in pair_languages else recall == 0
        expected_reasons = {"caption_prose" if language == "en" else "caption_unlikely"}
        reasons = get_caption_reasons(params, make_batch({language: 20}, 3, is_prose=True))
        assert reasons == (expected_reasons if language in covered_languages else set())


def test_multilingual_model_checks_pairs_in_its_languages_without_coverage(caplog):
    params = fit_params({"en": 380, "mi": 20}, "ViT-B-16-SigLIP2")
    assert "Only pair_mismatch also runs, in cs, de, en" in caplog.text
    assert compute_flagged_fraction(params, make_batch({"de": 100}, 1)) <= 0.1
    assert compute_flagged_fraction(params, make_batch({"de": 50}, 2, is_mismatched=True)) > 0.8
    assert (
        compute_flagged_fraction(params, make_batch({"mi": 50}, 2, is_mismatched=True), "pair_")
        == 0
    )
    assert get_caption_reasons(params, make_batch({"de": 20}, 3, is_prose=True)) == set()


def test_pair_loss_uses_the_logit_scale_of_the_model():
    batch = make_batch({"en": 20}, 1)
    losses_by_scale = {}
    for name in ("ViT-B-32", "ViT-B-16-SigLIP2"):
        params = fit_params({"en": 200}, name)
        inputs = build_check_inputs(params, batch, {})
        [score] = PairMismatchCheck().score(select_by_prefix(params, "pair"), inputs)
        losses_by_scale[PINNED_MODELS[name].logit_scale] = score.values_N
    # The nearest negative dominates each sum, so the loss is almost proportional to the scale.
    clip_losses_N, siglip_losses_N = (losses / scale for scale, losses in losses_by_scale.items())
    torch.testing.assert_close(siglip_losses_N, clip_losses_N, rtol=0.02, atol=0)


def test_fit_warns_about_uncovered_languages(caplog):
    fit_params({"en": 180, "de": 20})
    assert "10% of the sample's captions are in languages other than en" in caplog.text


@pytest.mark.parametrize(
    ("reason", "severity", "caption", "expected"),
    [
        ("caption_scrambled", 0.6, "dog the a on sits Small table", True),
        ("caption_scrambled", 0.6, "fork in the road sign", False),
        ("caption_scrambled", 1.1, "bench wooden sitting man old", True),
        ("caption_keyword_spam", 0.6, "dog, puppy, cute, pet, wallpaper", True),
        ("caption_keyword_spam", 0.6, "Teddy bear case for all phones - choose a color", False),
        ("caption_keyword_spam", 0.3, "modern linear thin flat design", False),
    ],
)
def test_specific_reason_needs_words_that_agree(reason, severity, caption, expected):
    batch = load_batch([{"caption": caption, "language": code} for code in ("en", "de", None)])
    is_confirmed_N = confirm_caption_reason(batch, reason, torch.full((3,), severity))
    assert is_confirmed_N.tolist() == [expected, False, False]
