"""What all stages guarantee: light imports, and the JSON layout of format version 1."""

import json
import subprocess
import sys

import pytest

from scanner.pipeline.stages.embed_prompts import PromptList
from scanner.pipeline.stages.sample import RoundingErrors
from scanner.pipeline.worker.training_files import TrainingPlan, TrainingResults
from scanner.storage.location import Location

IMPORT_ALL_STAGES = """
import importlib, pkgutil, sys
from scanner.pipeline import stages
for module in pkgutil.iter_modules(stages.__path__):
    importlib.import_module(f"{stages.__name__}.{module.name}")
print(*sys.modules)
"""


def test_stage_modules_import_no_heavy_library():
    output = subprocess.check_output([sys.executable, "-c", IMPORT_ALL_STAGES], text=True)
    module_names = set(output.split())
    assert "scanner.pipeline.stages.score" in module_names
    assert module_names & {"torch", "ray", "duckdb", "faiss", "scipy"} == set()


@pytest.mark.parametrize(
    ("model_type", "stored_value"),
    [
        (PromptList, ["a photo of a cat.", "a photo of a café."]),
        (RoundingErrors, [[0.1 + 0.2, -1e-9], [0.0, 3.0]]),
        (TrainingPlan, {"files": ["0_0_0_8.parquet"], "digests": [-(2**63), 2**63 - 1]}),
        (TrainingResults, {"digest": "0123abcd", "errors": [0.10000000149011612]}),
    ],
)
def test_stored_json_round_trips_with_the_same_keys(tmp_path, model_type, stored_value):
    file = Location.parse(tmp_path / "file.json")
    file.write_json(stored_value)
    file.write_model(file.read_model(model_type))
    assert json.loads(file.read_bytes()) == stored_value
