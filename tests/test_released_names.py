"""The released command-line options, Python parameters and summary fields keep their spelling.

Users' scripts depend on these names. Extend the tables for a new name, and never remove one.
"""

import argparse
import dataclasses
import inspect
from typing import get_args, get_type_hints

import pytest

import scanner
import scanner.geometry
from scanner.cli.parser import build_parser
from scanner.errors import ExitCode

THRESHOLDS = "--false-alarm-rate --paper-rule --no-paper-rule --duplicate-threshold --ignore-reason"
THRESHOLD_KEYWORDS = "false_alarm_rate paper_rule duplicate_threshold ignore_reasons"
FIT_OPTIONS = (
    "--out --image-column --caption-column --id-column --label-column --image-root --model "
    "--precision --sample-rows --fault --trusted --classes --latent --epochs --sd-model --device "
    "--workers --quiet --metadata-sql --prior"
)
SCAN_OPTIONS = (
    f"{FIT_OPTIONS} --reference --keep --embeddings --no-embeddings --duplicates --no-duplicates "
    f"--sd-rows --pictures --scorer {THRESHOLDS}"
)
# For each command, its positional arguments in order, and its options.
COMMAND_LINES = {
    "fit": ("DATA", FIT_OPTIONS),
    "scan": ("DATA", f"{SCAN_OPTIONS} --dry-run"),
    "nightly": ("DATA", f"{SCAN_OPTIONS} --policy --keep-nights --accept-changes"),
    "query": ("RUN SQL", f"--format --out {THRESHOLDS}"),
    "report": ("RUN", f"--policy {THRESHOLDS} --quiet"),
    "diff": ("OLD_RUN NEW_RUN", f"--format {THRESHOLDS}"),
    "score": (
        "RUN",
        "--prompt --examples --head --aesthetic --activation --no-normalize --remove --workers "
        "--quiet",
    ),
    "cluster": ("RUN", "--clusters --remove --workers --quiet"),
    "gallery": ("RUN", f"--out --where --order-by --limit {THRESHOLDS} --quiet"),
    "review": ("RUN FILE", "--quiet"),
    "export": (
        "RUN",
        f"--out --where --format --with-scores --tar-rows {THRESHOLDS} --workers --quiet",
    ),
    "similar": (
        "RUN",
        "--id --shard --row --image --text --against --captions --limit --format "
        "--duplicate-threshold",
    ),
    "inspect": ("REF", "--format --plots"),
    "slerp": ("A B", "--run --out --steps --decoder --reference --repeats --seed --quiet"),
    "demo": ("", "--out"),
    "download": ("MODEL", ""),
}

FIT_KEYWORDS = (
    "image_column caption_column id_column label_column image_root model precision sample_rows "
    "faults trusted classes latent epochs sd_model device workers quiet metadata_sql prior"
)
SCAN_KEYWORDS = (
    f"{FIT_KEYWORDS} reference keep embeddings duplicates sd_rows pictures false_alarm_rate "
    "paper_rule duplicate_threshold scorers ignore_reasons"
)
# For each function, its positional parameters in order, and its keyword-only parameters.
SIGNATURES = {
    "fit": ("data out", FIT_KEYWORDS),
    "scan": ("data out", SCAN_KEYWORDS),
    "nightly": ("data out", f"{SCAN_KEYWORDS} policy keep_nights accept_changes"),
    "preview": (
        "data out",
        "image_column caption_column id_column label_column keep image_root metadata_sql",
    ),
    "query": ("run sql", THRESHOLD_KEYWORDS),
    "report": ("run", f"policy {THRESHOLD_KEYWORDS} quiet"),
    "diff": ("old new", THRESHOLD_KEYWORDS),
    "score": ("run", "prompts examples heads aesthetic activation normalize remove workers quiet"),
    "cluster": ("run", "clusters remove workers quiet"),
    "gallery": ("run out", f"where order_by limit {THRESHOLD_KEYWORDS} quiet"),
    "review": ("run file", "quiet"),
    "export": ("run out", f"where format with_scores tar_rows {THRESHOLD_KEYWORDS} workers quiet"),
    "similar": ("run", "id shard row image text against captions limit duplicate_threshold"),
    "inspect": ("reference", "plots"),
    "slerp": ("source target out", "run steps decoder reference repeats seed quiet"),
    "demo": ("out", "quiet"),
    "download": ("model", ""),
}

SUMMARY_FIELDS = {
    "ScanSummary": "run model reference shards rows scanned_rows statuses reasons "
    "false_alarm_rate duplicate_threshold unreadable_shards seconds",
    "PreviewSummary": "rows is_estimate shards layouts samples excluded_files warnings "
    "unreadable_shards refusal",
    "FitSummary": "reference fingerprint model rows unreadable_shards",
    "ExportSummary": "out rows copied_rows files bytes unreadable_shards seconds",
    "ScoreSummary": "run columns rows scored_rows validation seconds",
    "ClusterSummary": "run rows clusters redundant_rows seconds",
    "GallerySummary": "run out rows matching_rows",
    "ReviewSummary": "run decisions kept_rows dropped_rows",
    "ReportSummary": "html json verdict totals",
    "DiffSummary": "format_version old new reference false_alarm_rate finished rows flagged drift "
    "reasons scores shards recipe_versions duplicate_threshold ignore_reasons",
    "NightlySummary": "format_version outcome exit_code message started seconds run night "
    "previous_night scanned_rows unreadable_shards verdict rows worst_shards report diff "
    "is_baseline changes_accepted upgraded_from",
    "InspectSummary": "reference fingerprint model weights latent classes checks faults "
    "calibration_rows image caption verdicts prior",
    "SlerpSummary": "strip angles walks measures drift",
}
ERROR_NAMES = ("ShardscanError", "RefusedError", "StorageError", "StoppedError")
SCORER_NAMES = ("OutputColumn", "Scorer", "ScorerBatch", "ScorerModel")


def get_command_parsers():
    actions = build_parser()._actions
    return next(action for action in actions if action.nargs == argparse.PARSER).choices


def get_field_names(summary_type):
    if dataclasses.is_dataclass(summary_type):
        return {field.name for field in dataclasses.fields(summary_type)}
    return set(summary_type.model_fields)


def test_commands_and_top_level_options():
    flags = {flag for action in build_parser()._actions for flag in action.option_strings}
    assert flags == {"-h", "--help", "--version"}
    assert get_command_parsers().keys() == COMMAND_LINES.keys()


@pytest.mark.parametrize("command", COMMAND_LINES)
def test_command_line_arguments(command):
    expected_positionals, expected_flags = COMMAND_LINES[command]
    actions = get_command_parsers()[command]._actions
    positionals = [action.metavar for action in actions if not action.option_strings]
    flags = {flag for action in actions for flag in action.option_strings}
    assert positionals == expected_positionals.split()
    assert flags == {"-h", "--help", *expected_flags.split()}


@pytest.mark.parametrize(
    ("command", "expected_formats"),
    [
        ("query", "table csv jsonl parquet"),
        ("similar", "table csv jsonl"),
        ("diff", "table json"),
        ("inspect", "table json"),
    ],
)
def test_output_formats(command, expected_formats):
    action = get_command_parsers()[command]._option_string_actions["--format"]
    assert (action.choices, action.default) == (expected_formats.split(), "table")


@pytest.mark.parametrize("function_name", SIGNATURES)
def test_python_parameters(function_name):
    expected_positionals, expected_keywords = SIGNATURES[function_name]
    parameters = inspect.signature(getattr(scanner, function_name)).parameters
    kinds = {name: parameter.kind for name, parameter in parameters.items()}
    positionals = [
        name for name, kind in kinds.items() if kind is inspect.Parameter.POSITIONAL_OR_KEYWORD
    ]
    assert positionals == expected_positionals.split()
    assert kinds.keys() - set(positionals) == set(expected_keywords.split())


@pytest.mark.parametrize("class_name", SUMMARY_FIELDS)
def test_summary_fields(class_name):
    assert get_field_names(getattr(scanner, class_name)) == set(SUMMARY_FIELDS[class_name].split())


def test_nested_summary_fields():
    slerp_types = get_type_hints(scanner.SlerpSummary)
    verdict_type = get_args(get_type_hints(scanner.InspectSummary)["verdicts"])[1]
    [step_type] = get_args(get_args(slerp_types["walks"])[1])
    metrics_type = get_args(slerp_types["measures"])[1]
    assert get_type_hints(verdict_type).keys() == {"grade", "meaning", "advice"}
    assert get_type_hints(step_type).keys() == {"degrees", "norm", "id", "cosine"}
    expected_metrics = {"total_variation", "true_variation", "entropy", "saturated"}
    assert get_type_hints(metrics_type).keys() == expected_metrics


def test_package_exports():
    assert set(scanner.__all__) == {*SIGNATURES, *SUMMARY_FIELDS, *ERROR_NAMES, *SCORER_NAMES}
    for name in scanner.__all__:
        assert getattr(scanner, name).__name__ == name
    assert isinstance(scanner.__version__, str)


def test_geometry_api():
    method_names = "load whiten unwhiten norm log_likelihood rescale angle slerp"
    space_type = scanner.geometry.Space
    assert {"angle", "circle"} <= vars(scanner.geometry).keys()
    assert set(method_names.split()) <= set(dir(space_type))
    assert [*inspect.signature(space_type.load).parameters] == ["reference", "side"]
    slerp_parameters = [*inspect.signature(space_type.slerp).parameters]
    assert slerp_parameters == ["self", "source", "target", "degrees"]


def test_exit_codes():
    assert sorted(ExitCode) == [0, 1, 2, 3, 4, 70, 130]
