"""The stored form of a run's state, and the order in which its transitions write files."""

import json
from pathlib import Path

import pydantic
import pytest

from scanner.checks.reference.store import BUILTIN_REFERENCE, Reference
from scanner.data.shard import Dataset
from scanner.errors import RefusedError, StorageError
from scanner.runs.parts import PartTracker
from scanner.runs.run import Run
from scanner.runs.snapshots import add_snapshot
from scanner.runs.state import RunConfig, RunSettings, RunState
from scanner.storage.location import Location
from tests.edited_runs import update_run_state

METADATA = "shardscan-run.json"
DATASET = Dataset(shards=[], unreadable_shards={"a.parquet": "the file is empty"})


@pytest.fixture(scope="module")
def builtin_reference():
    return Reference.load(BUILTIN_REFERENCE)


@pytest.fixture
def run(tmp_path, builtin_reference):
    config = RunConfig(
        data_roots=["/data"],
        model=builtin_reference.model,
        stores_embeddings=True,
        detects_duplicates=True,
    )
    return Run(Location.parse(tmp_path), RunState(config=config))


@pytest.fixture
def part_tracker(run):
    return PartTracker([], run.part_directories)


@pytest.fixture
def written_entries(tmp_path, monkeypatch):
    """For each file that is written, in order, its top-level entry in the run directory."""
    entries, write_bytes = [], Location.write_bytes

    def record_write(location, content):
        entries.append(Path(location.url).relative_to(tmp_path).parts[0])
        write_bytes(location, content)

    monkeypatch.setattr(Location, "write_bytes", record_write)
    return entries


def test_stored_keys_are_those_of_format_version_1(run, tmp_path):
    run.begin_fit(DATASET)
    expected_keys = """
        format_version data model recipe_version choices kept_types_differ embeddings duplicates fit
        reference reference_is_built_in calibration_rows false_alarm_rate paper_rule latent
        largest_error sd_rows pictures manifest reconstructed sd_files stage_is_whole searched
        several_captions captions_are_labels is_night keep_nights statuses reasons"""
    assert json.loads((tmp_path / METADATA).read_text()).keys() == set(expected_keys.split())
    assert Run.find(run.directory).state == run.state


@pytest.mark.parametrize("stored_fields", [{"unknown_key": 1}, {"model": None}, {"sd_rows": "x"}])
def test_invalid_metadata_is_refused(run, tmp_path, stored_fields):
    run.begin_fit(DATASET)
    update_run_state(tmp_path, **stored_fields)
    with pytest.raises(RefusedError, match=next(iter(stored_fields))):
        Run.find(run.directory)


def test_state_cannot_be_assigned(run):
    with pytest.raises(AttributeError):
        run.state = run.state
    with pytest.raises(pydantic.ValidationError):
        run.state.progress.manifest_name = "other.parquet"


def test_begin_fit_writes_metadata_first_and_manifest_before_its_references(run, written_entries):
    run.begin_fit(DATASET)
    assert written_entries == [METADATA, "shards", "views.sql", METADATA]


def test_fingerprint_is_saved_only_after_the_reference(run, builtin_reference, written_entries):
    run.attach_reference(builtin_reference)
    run.attach_reference(builtin_reference)
    assert written_entries == [METADATA, "reference", "reference", METADATA]
    assert Run.find(run.directory).state.reference.fingerprint == builtin_reference.fingerprint


def test_failed_save_leaves_the_state_unchanged(run, part_tracker, tmp_path):
    initial_state = run.state
    (tmp_path / METADATA).mkdir()
    with pytest.raises(StorageError):
        run.publish_finished(DATASET, part_tracker)
    assert run.state == initial_state


def test_reason_counts_are_kept_until_the_settings_change(run, part_tracker):
    run.publish_finished(DATASET, part_tracker)
    run.record_reason_counts({"image_blurred": 1})
    run.apply_settings(RunSettings())
    run.publish_finished(DATASET, part_tracker)
    assert run.state.statistics.reason_counts == {"image_blurred": 1}
    run.apply_settings(RunSettings(false_alarm_rate=0.01))
    assert run.state.statistics.reason_counts is None


def test_snapshots_of_one_date_are_sorted_numerically(run, part_tracker):
    run.publish_finished(DATASET, part_tracker)
    names = [add_snapshot(run).directory.name for _ in range(11)]
    assert run.list_snapshot_names() == names
    assert len(set(names)) == 11
