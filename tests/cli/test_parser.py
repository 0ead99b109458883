"""The command-line options that are generated from the config classes."""

import subprocess
import sys

import pytest

from scanner.cli.parser import COMMAND_NAMES, build_parser
from scanner.pipeline.config import FitConfig, NightlyConfig, ScanConfig


def parse_options(command_line):
    options = vars(build_parser().parse_args(command_line.split()))
    del options["run_command"]
    return options


@pytest.mark.parametrize(
    ("command", "config_type"),
    [("fit", FitConfig), ("scan", ScanConfig), ("nightly", NightlyConfig)],
)
def test_command_line_defaults_equal_python_defaults(command, config_type):
    assert parse_options(f"{command} a --out b") == vars(config_type(["a"], "b"))


def test_values_are_converted_to_the_field_types():
    options = parse_options(
        "nightly a b --out run --keep x,y --keep z --fault blur=p --fault glare=q=r --trusted "
        "--no-embeddings --paper-rule --sd-rows all --false-alarm-rate 0.01 --keep-nights 3"
    )
    assert NightlyConfig(**options) == NightlyConfig(
        ["a", "b"],
        "run",
        keep=["x", "y", "z"],
        faults={"blur": "p", "glare": "q=r"},
        trusted=True,
        embeddings=False,
        paper_rule=True,
        sd_rows="all",
        false_alarm_rate=0.01,
        keep_nights=3,
    )
    assert parse_options("scan a --out run --sd-rows 5")["sd_rows"] == 5


@pytest.mark.parametrize(
    "arguments", ["", "--out b --fault blur", "--out b --fault x=p --fault x=q", "--out b --work 1"]
)
def test_invalid_arguments_exit_2(arguments):
    with pytest.raises(SystemExit, match="2"):
        parse_options(f"scan a {arguments}")


@pytest.mark.parametrize("command", COMMAND_NAMES)
def test_help_exits_0(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        parse_options(f"{command} --help")
    assert f"shardscan {command}" in capsys.readouterr().out


def test_help_imports_only_the_standard_library():
    program = """
import contextlib, sys
initial_modules = set(sys.modules)
from scanner.cli import main
with contextlib.suppress(SystemExit):
    main(["scan", "--help"])
packages = {name.partition(".")[0] for name in sys.modules.keys() - initial_modules}
assert packages - sys.stdlib_module_names == {"scanner"}, packages - sys.stdlib_module_names
"""
    subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.DEVNULL)
