"""Builds the argument parser from the modules in `scanner.cli.commands`."""

from argparse import ArgumentParser
from importlib import import_module

from scanner.utils.version import __version__

# In the order in which `--help` lists them.
COMMAND_NAMES = (
    "scan",
    "nightly",
    "fit",
    "query",
    "report",
    "diff",
    "score",
    "cluster",
    "gallery",
    "review",
    "export",
    "similar",
    "inspect",
    "slerp",
    "demo",
    "download",
)


def build_parser() -> ArgumentParser:
    """Return the parser. Its result has the command's options and its `run_command` function."""
    parser = ArgumentParser(
        prog="shardscan",
        description="Find and classify the defective rows of an image and caption data set, and "
        "query them with SQL.",
        epilog="Exit codes: 0 success, 1 the policy failed, 2 refused, 3 finished but some shards "
        "could not be read, 4 stopped partway, 70 internal error, 130 interrupted.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMAND_NAMES:
        module = import_module(f"scanner.cli.commands.{name}")
        subparser = subparsers.add_parser(
            name, help=module.DESCRIPTION, description=module.DESCRIPTION, allow_abbrev=False
        )
        module.add_options(subparser)
        subparser.set_defaults(run_command=module.run_command)
    return parser
