"""Generates command-line options from the config classes in `scanner.pipeline.config`."""

from argparse import Action, ArgumentError, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Collection
from dataclasses import MISSING, Field, replace
from typing import Any

from scanner.pipeline.config import FitConfig, Option, ScanConfig, iter_options
from scanner.runs.thresholds import THRESHOLD_NAMES


class MappingAction(Action):
    """Collects repeated NAME=VALUE arguments into a dictionary."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, value: object, flag: str | None = None
    ) -> None:
        mapping = getattr(namespace, self.dest) or {}
        name, _, item = str(value).partition("=")
        if not item or name in mapping:
            raise ArgumentError(self, f"expected {self.metavar}, and each NAME once, not {value!r}")
        setattr(namespace, self.dest, mapping | {name: item})


def add_config_options(parser: ArgumentParser, config_type: type[FitConfig]) -> None:
    """Add one argument for each field of `config_type`, with the field's name as its `dest`."""
    for config_field, option in iter_options(config_type):
        _add_option(parser, config_field, option)


def add_threshold_options(
    parser: ArgumentParser, default_run: str = "the run", names: Collection[str] = THRESHOLD_NAMES
) -> None:
    """Add an option for each field of `Thresholds`, to a command that does not store them.

    Args:
        parser: The command's parser.
        default_run: The run whose settings are the defaults, for the help text.
        names: The fields that apply to the command.
    """
    default_description = f"the value stored in {default_run}"
    for config_field, option in iter_options(ScanConfig):
        if config_field.name in names:
            _add_option(
                parser, config_field, replace(option, default_description=default_description)
            )


def add_format_option(parser: ArgumentParser, *other_formats: str) -> None:
    """Add `--format` as `output_format`, with the default `table` and `other_formats`."""
    parser.add_argument(
        "--format", dest="output_format", choices=["table", *other_formats], default="table"
    )


def add_workers_option(parser: ArgumentParser) -> None:
    """Add `--workers`, to a command that reads stored embeddings."""
    parser.add_argument(
        "--workers",
        type=int,
        metavar="N",
        help="the number of worker processes (default: enough to use all cores)",
    )


def add_quiet_option(parser: ArgumentParser) -> None:
    """Add `--quiet`."""
    parser.add_argument("--quiet", action="store_true", help="show no progress")


def _add_option(parser: ArgumentParser, config_field: Field[Any], option: Option) -> None:
    if option.kind == "positional":
        parser.add_argument(config_field.name, nargs="+", metavar=option.metavar, help=option.help)
        return
    settings: dict[str, Any] = {"dest": config_field.name, "help": option.help}
    if config_field.default is MISSING:
        settings["required"] = True
    else:
        settings["default"] = config_field.default
    if option.metavar is None:  # a default of None needs `--no-NAME` to express False
        settings["action"] = BooleanOptionalAction if config_field.default is None else "store_true"
    else:
        settings |= {"metavar": option.metavar, "type": option.parse}
    if option.kind != "scalar":
        settings["action"] = MappingAction if option.kind == "mapping" else "extend"
        settings["help"] += "; may be repeated"
    parser.add_argument(option.flag or f"--{config_field.name.replace('_', '-')}", **settings)
