"""Log output and progress lines."""

import logging
import sys

from scanner.utils.logging import ALLOW_REPEAT, WarningCollector, log_to_stderr
from scanner.utils.progress import track_progress

logger = logging.getLogger("scanner.example")


def test_records_are_sanitized_and_warnings_are_printed_once(capsys, caplog):
    with log_to_stderr(), log_to_stderr():
        logger.info("reading s3://me:secret@bucket \x1b[2J")
        logger.warning("first")
        logger.warning("first")
        logger.warning("first", extra=ALLOW_REPEAT)
    expected_lines = [r"reading s3://***@bucket \x1b[2J", "Warning: first", "Warning: first"]
    assert capsys.readouterr().err.splitlines() == expected_lines
    assert len(caplog.records) == 4


def test_quiet_hides_info_and_applies_to_nested_blocks(capsys):
    with log_to_stderr():
        with log_to_stderr(quiet=True), log_to_stderr():
            logger.info("hidden")
            logger.warning("shown")
        logger.info("verbose again")
    logger.info("outside any command")
    assert capsys.readouterr().err == "Warning: shown\nverbose again\n"


def test_console_handler_on_root_logger_does_not_duplicate_output(capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [logging.StreamHandler(sys.stderr)])
    with log_to_stderr():
        logger.info("once")
    assert capsys.readouterr().err == "once\n"


def test_collector_returns_distinct_warnings_once():
    with WarningCollector() as collector:
        for message in ("a", "b", "a"):
            logger.warning(message)
        assert (collector.drain(), collector.drain()) == (["a", "b"], [])


def test_progress_is_logged_on_completion_without_a_terminal(capsys):
    with log_to_stderr(), track_progress("Scoring", completed=1, total=3) as progress:
        progress.advance(0, waiting=True)
        progress.advance(2)
    assert capsys.readouterr().err == "Scoring: 3/3 rows\n"
