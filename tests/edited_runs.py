"""Puts a run into another state without a scan, by editing its metadata file."""

import json
import shutil
from pathlib import Path


def update_run_state(run_directory, **stored_fields):
    """Replace keys of the run's `shardscan-run.json` in place, and return `run_directory`."""
    path = Path(str(run_directory)) / "shardscan-run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | stored_fields))
    return run_directory


def copy_run_with_state(run_directory, parent_directory, **stored_fields):
    """Copy the run into `parent_directory`, replace keys of its state, and return the copy."""
    copy_directory = shutil.copytree(run_directory, parent_directory / "edited", dirs_exist_ok=True)
    return update_run_state(copy_directory, **stored_fields)
