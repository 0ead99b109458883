"""Parsing and validation of the policy file."""

import json
import re

import jsonschema
import pytest

from scanner import RefusedError
from scanner.analysis.gate.policy import Limits, Policy
from scanner.checks.methods import CHECKS
from scanner.checks.reasons import REASON_CATALOG
from scanner.checks.reference.store import BUILTIN_REFERENCE, Reference
from scanner.runs.loading import validate_reasons
from scanner.storage.location import Location
from tests.support import REPOSITORY_ROOT


def load_policy(directory, text, encoding="utf-8"):
    path = directory / "policy.yaml"
    path.write_bytes(text.encode(encoding))
    return Policy.load(Location.parse(path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_policy_accepts_common_encodings_and_number_formats(tmp_path, encoding):
    text = '# café\r\nset:\r\n  flagged: 5 %\r\n  drift: 1e-1\r\n  reasons: {any: "0.5"}\r\n'
    expected = Policy(set=Limits(flagged=0.05, drift=0.1, reasons={"any": 0.5}))
    assert load_policy(tmp_path, text, encoding) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("set: {flaged: 0.1}", "Unknown key set.flaged. Did you mean flagged"),
        ("shards: {flagged: 0.1}", "Did you mean shard"),
        ("set:\nflagged: 0.1", "flagged must be indented under set: or shard:"),
        ("set: {flagged: 5}", "must be a fraction from 0 to 1.*not 5"),
        ("set:\n  flagged: 0,05", "not the string '0,05'"),
        ("set: {flagged: .nan}", "not nan"),
        ("set: {flagged: no}", "not False"),
        ("set:\n  flagged:", "not an empty value"),
        ("set: 0.1", "set must be a mapping"),
        ("min_rows: 1\nmin_rows: 2", "duplicate key min_rows.*line 2"),
        ("min_rows: -1", "min_rows must be greater"),
        ("set:\n\tflagged: 0.1", "not valid YAML.*line 2"),
        ("set: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("# nothing", "sets no limit"),
    ],
)
def test_invalid_policy_error_identifies_the_problem(tmp_path, text, message):
    with pytest.raises(RefusedError, match=message):
        load_policy(tmp_path, text)


def test_published_schema_agrees_with_model():
    schema = json.loads((REPOSITORY_ROOT / "schemas/policy.json").read_text())
    valid_document = {"set": {"flagged": "5%", "reasons": {"any": 0.01}}, "min_rows": 10}
    jsonschema.validate(valid_document, schema)
    Policy.model_validate(valid_document)
    for invalid_document in ({"sett": {}}, {"set": {"flagged": 5}}, {"shard": {"drift": None}}):
        assert not jsonschema.Draft202012Validator(schema).is_valid(invalid_document)
        with pytest.raises(ValueError, match="1 validation error"):
            Policy.model_validate(invalid_document)


def test_unknown_reason_is_rejected():
    policy = Policy(set=Limits(reasons={"image_blured": 0}))
    with pytest.raises(RefusedError, match="Did you mean image_blurred"):
        validate_reasons(policy.referenced_reasons, "--policy", BUILTIN_REFERENCE)


def test_every_fitted_declared_and_documented_reason_is_accepted():
    fitted_reasons = Reference.load(BUILTIN_REFERENCE).faults
    declared_reasons = [reason for check in CHECKS for reason in check.reasons]
    reason_table = (REPOSITORY_ROOT / "docs/checks.md").read_text().partition("## The false-alarm")
    documented_reasons = re.findall(r"`((?:image|caption|pair|duplicate)_\w+)", reason_table[0])
    assert len(fitted_reasons) > 10
    assert len(documented_reasons) > 10
    reasons = {*fitted_reasons, *declared_reasons, *documented_reasons}
    assert reasons <= set(REASON_CATALOG)
    validate_reasons(reasons, "--policy", None)
