"""Importing, validating and identifying a custom scorer."""

import sys

import pytest

import scanner
from scanner.scorers.custom import CustomScorer, parse_scorer_names
from tests.scorers.support import write_scorer


@pytest.fixture(autouse=True)
def _enter_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # edits follow within a second


@pytest.mark.parametrize(
    ("name", "class_body", "message"),
    [
        ("user_scorers.py", "", "must be MODULE:CLASS"),
        ("./user_scorers.py:Length", "", "must be MODULE:CLASS"),
        ("__main__:Length", "", "Move it to a module"),
        ("absent.scorers:Length", "", "No module named 'absent'.* current directory"),
        ("sys:Length", "", "has no .py file"),
        ("user_scorers:Width", "", "user_scorers.py has no subclass of scanner.Scorer named Width"),
        ("user_scorers:OutputColumn", "", "has no subclass"),
        ("user_scorers:Scorer", "", "abstract"),
        (None, "def", r"SyntaxError.*user_scorers.py, line 11"),
        (None, "import absent", r"'absent' \(.*user_scorers.py, line 11\)\.$"),
        (None, "raise SystemExit(0)", "cannot be imported: SystemExit"),
        (None, "def __init__(self, path): ...", "cannot be instantiated.*'path'"),
        (None, "modality = 'text'", "modality must be"),
        (None, "version = object()", "version must be"),
        (None, "columns = []", "columns must be"),
        (None, "columns = columns[0]", "columns must be"),
        (None, "columns = columns * 2", "'caption_length' .* needs an unused"),
        (None, "columns = [OutputColumn('language', '')]", "'language' .* needs an unused"),
        (None, "columns = [OutputColumn('flagged', '')]", "'flagged' .* needs an unused"),
        (None, "columns = [OutputColumn('My Score', '')]", "snake_case"),
        (None, "columns = [OutputColumn('length', '', int)]", "has the type <class 'int'>"),
    ],
)
def test_invalid_scorer_is_refused_before_any_write(tmp_path, name, class_body, message):
    default_name = write_scorer(tmp_path, class_body)
    with pytest.raises(scanner.RefusedError, match=message):
        scanner.scan("data", "run", scorers=name or default_name)
    assert not (tmp_path / "run").exists()
    assert "user_scorers" not in sys.modules
    assert str(tmp_path) not in sys.path


def test_classes_and_names_are_parsed():
    assert parse_scorer_names([scanner.Scorer, "a:B", "a:B"]) == [
        "scanner.scorers.base:Scorer",
        "a:B",
    ]
    assert parse_scorer_names("none") == []


def test_digest_covers_imported_code_and_the_version_but_no_comment(tmp_path, monkeypatch):
    package = tmp_path / "package"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "constants.py").write_text("from helper import LIMIT")
    (tmp_path / "helper.py").write_text("LIMIT = 1")
    body = (
        "import os; version = os.environ['VERSION']\n    def load(self, _): from . import constants"
    )
    name = f"package.{write_scorer(package, body)}"
    monkeypatch.setenv("VERSION", "1")
    original = CustomScorer.resolve(name)
    assert original.root_directory == tmp_path

    (tmp_path / "helper.py").write_text("LIMIT=1  # a comment")
    (tmp_path / "unrelated.py").write_text("LIMIT = 2")
    assert CustomScorer.resolve(name) == original
    (tmp_path / "helper.py").write_text("LIMIT = 2")
    edited = CustomScorer.resolve(name)
    monkeypatch.setenv("VERSION", "2")
    assert len({original.digest, edited.digest, CustomScorer.resolve(name).digest}) == 3


def test_worker_refuses_other_code_than_the_driver_has(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    scorer = CustomScorer.resolve(write_scorer(tmp_path, module_name="edited_scorers"))
    write_scorer(tmp_path, "limit = 2", module_name="edited_scorers")
    with pytest.raises(scanner.RefusedError, match="differs from the driver's"):
        scorer.create_instance()
