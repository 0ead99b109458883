"""What checks declare: the reason catalog, the output columns, and a reference's coverage."""

import subprocess
import sys

import pyarrow as pa
import pytest
import torch

from scanner.checks import coverage
from scanner.checks.base import OutputColumn, validate_checks
from scanner.checks.columns import build_check_schema
from scanner.checks.corruptions.selection import BENIGN_REASON, CORRUPTION_REASONS
from scanner.checks.methods import CHECKS
from scanner.checks.reasons import (
    REASON_CATALOG,
    STATUS_REASONS,
    Reason,
    ReasonKind,
    build_reason_catalog,
)
from scanner.checks.reference.store import BUILTIN_REFERENCE, Reference
from scanner.checks.runner import build_check_inputs, run_checks
from tests.checks import example_checks
from tests.checks.datasets import SyntheticEmbeddings
from tests.support import REPOSITORY_ROOT


def make_rule(**attributes):
    rule = example_checks.PortraitPanoramaRule()
    vars(rule).update(attributes)
    return rule


@pytest.fixture(scope="module")
def builtin_reference():
    return Reference.load(BUILTIN_REFERENCE)


def test_declarations_import_without_torch():
    program = (
        "import sys; from scanner.checks import columns, coverage, reasons; "
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=REPOSITORY_ROOT).returncode == 0


def test_catalog_has_every_status_and_corruption():
    statuses = {name for name, reason in REASON_CATALOG.items() if reason.kind is ReasonKind.STATUS}
    assert statuses == STATUS_REASONS
    for modality, names in CORRUPTION_REASONS.items():
        for name in {*names} - {BENIGN_REASON}:
            assert REASON_CATALOG[name][1:3] == (modality, ReasonKind.STATISTICAL)


def test_catalog_includes_added_checks():
    catalog = build_reason_catalog([*CHECKS, *example_checks.CHECKS])
    added_names = catalog.keys() - REASON_CATALOG.keys()
    assert added_names == {"pair_portrait_panorama", "image_very_wide", "caption_verbose"}
    assert catalog["pair_portrait_panorama"].is_rule
    assert catalog["caption_verbose"] == Reason(
        "caption_verbose", "caption", ReasonKind.STATISTICAL, "The caption is unusually long."
    )


def test_conflicting_descriptions_are_rejected():
    with pytest.raises(ValueError, match="pair_mismatch"):
        build_reason_catalog([*CHECKS, make_rule(reasons={"pair_mismatch": "Another text."})])


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("name", "pair", "unique identifier"),
        ("name", "tails", "unique identifier"),
        ("name", "a.b", "unique identifier"),
        ("modality", "audio", "unknown modality"),
        ("reasons", {"image_other": "Text."}, "starts with its modality"),
        ("required_modalities", ("pair",), "unknown modalities or metrics"),
        ("required_metrics", ("sharpness",), "unknown modalities or metrics"),
    ],
)
def test_invalid_declaration_is_rejected(attribute, value, message):
    with pytest.raises(ValueError, match=message):
        validate_checks([*CHECKS, make_rule(**{attribute: value})])


@pytest.mark.parametrize(
    "column",
    [
        OutputColumn("flagged", "A column of audit."),
        OutputColumn("own__rate", "An internal column."),
        OutputColumn("Sharpness", "Not lowercase."),
        OutputColumn("sharpness", "An unsupported type.", pa.float32()),
    ],
)
def test_invalid_output_column_is_rejected(column):
    with pytest.raises(ValueError, match=column.name):
        build_check_schema([make_rule(output_columns=(column,))])


def test_undeclared_reason_is_rejected():
    batch = SyntheticEmbeddings().make_batch(torch.arange(2), [None] * 2)
    with pytest.raises(ValueError, match="pair_portrait_panorama"):
        run_checks([make_rule(reasons={})], {}, build_check_inputs({}, batch, {}))


@pytest.mark.parametrize(
    "removed_prefixes",
    [
        (),
        ("whitening.caption", "caption_", "tails.caption_", "pair", "tails.pair"),
        ("denoisers", "tails.image_reconstruction"),
        ("image_directions", "tails.image_directions"),
        ("",),
    ],
    ids=["complete", "no_captions", "no_denoiser", "no_examples", "small_sample"],
)
def test_checks_that_a_sample_cannot_support_are_not_reported(builtin_reference, removed_prefixes):
    keys = [key for key in builtin_reference.check_params if not key.startswith(removed_prefixes)]
    assert coverage.find_unfitted_checks(keys) == []


def test_checks_added_after_the_fit_are_reported(builtin_reference, monkeypatch, caplog):
    coverage.warn_about_unfitted_checks(builtin_reference)
    assert caplog.records == []

    monkeypatch.setattr(coverage, "CHECKS", [*CHECKS, *example_checks.CHECKS])
    coverage.warn_about_unfitted_checks(builtin_reference)
    (message,) = caplog.messages
    assert "skipped: width, caption_length, never_fitted." in message
    assert "fit a new reference" in message
    keys = [*builtin_reference.check_params, "omitted.never_fitted"]
    assert coverage.find_unfitted_checks(keys) == ["width", "caption_length"]
