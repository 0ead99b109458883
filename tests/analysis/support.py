"""Helpers for the tests of the analysis commands."""

import json
import os
import re

import numpy as np
import pytest

import scanner
from scanner.cli.parser import build_parser
from tests.support import run_cli

SIGNED_URL = "https://example.com/a.jpg?X-Amz-Signature=0123secret"


def run_cli_in_process(*arguments):
    """Return a command's exit code. Unlike `main`, this installs no signal handlers."""
    options = vars(build_parser().parse_args([str(argument) for argument in arguments]))
    return options.pop("run_command")(**options)


def run_cli_tracing_imports(*arguments, expected_exit_code=0):
    """Run a command in a subprocess, and return its stdout and the modules that it imported."""
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    stdout, stderr = run_cli(*arguments, expected_exit_code=expected_exit_code, env=environment)
    imported_modules = {line.rpartition("|")[2].strip() for line in stderr.splitlines()}
    assert "argparse" in imported_modules
    return stdout, imported_modules


def assert_sql_reproduces_report(run, contents, sql_by_section):
    """Compare each section of `report.json` with the result of its SQL on the whole run."""
    results = {
        section: scanner.query(run, sql).to_pylist() for section, sql in sql_by_section.items()
    }

    queried_estimates = {row["reason"]: row["expected"] for row in results.pop("expected")}
    reported_estimates = {
        entry["reason"]: entry["expected"] for entry in contents["reasons"] if entry["expected"]
    }
    assert reported_estimates
    assert reported_estimates.items() <= queried_estimates.items()

    (histograms,) = results.pop("distributions")
    queried_counts = {
        score: [count for _, count in bins if count] for score, bins in histograms.items()
    }
    assert queried_counts == {
        entry["score"]: [count for count in entry["rows"] if count]
        for entry in contents["distributions"]
    }

    for section, rows in results.items():
        entries = [contents[section]] if section == "totals" else contents[section]
        assert entries or section == "unreadable_shards", section
        for row, entry in zip(rows, entries, strict=True):
            row.pop("image_digest", None)
            if row.get("caption") == SIGNED_URL:
                row["caption"] = "https://example.com/a.jpg?***"
            assert row == pytest.approx({column: entry[column] for column in row}), section


def read_gallery_contents(path):
    """Return the JSON from which a gallery's script builds its cards."""
    return json.loads(re.search(r'application/json">(.*?)</script>', path.read_text())[1])


def make_correlated_vectors(row_count, dimensions=12):
    """Draw rows from a normal distribution with a nonzero mean and a random covariance."""
    rng = np.random.default_rng(0)
    return rng.normal(size=(row_count, dimensions)) @ rng.normal(size=(dimensions, dimensions)) + 3


def normalize_rows(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
