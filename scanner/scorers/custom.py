"""Imports and validates the scorers that `--scorer` names. Importing it does not import torch."""

import importlib
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Self, get_args

from scanner.errors import RefusedError, describe_error
from scanner.scorers.base import Scorer, ScorerModality
from scanner.scorers.output_columns import OutputColumn
from scanner.scorers.sources import PACKAGE_NAME, read_sources
from scanner.utils.hashing import compute_digest

NO_SCORERS = "none"  # the value of `--scorer` that removes a run's custom scorers

type ScorerArgument = str | type[Scorer]


@dataclass(frozen=True, kw_only=True)
class CustomScorer:
    """Describes a user's scorer. It is pickled to the workers, which import the class themselves.

    Attributes:
        name: MODULE:CLASS.
        digest: Changes with the scorer's code, declarations and `version`.
        columns: The scorer's columns.
        root_directory: The entry of `sys.path` from which the driver imported the module.
    """

    name: str
    digest: str
    columns: tuple[OutputColumn, ...]
    root_directory: Path

    @classmethod
    def resolve(cls, name: str) -> Self:
        """Import a scorer from `sys.path` or else the current directory, and describe it.

        It restores `sys.path`, and unloads the user's modules that it has imported, so that the
        next call in this process sees edits to them.

        Raises:
            RefusedError: The import failed, or the class is not a valid scorer.
        """
        previous_path, previous_module_names = sys.path.copy(), set(sys.modules)
        try:
            return cls._import_scorer(name, Path.cwd())[1]
        finally:
            sys.path[:] = previous_path
            module = sys.modules.get(name.partition(":")[0])
            if module and (root_directory := _find_root_directory(module)):
                user_module_names = read_sources(module.__name__, root_directory).keys()
                for module_name in user_module_names - previous_module_names:
                    sys.modules.pop(module_name, None)

    def create_instance(self) -> Scorer:
        """Import the class in a worker, and return an instance.

        Raises:
            RefusedError: The import failed, or found other code than the driver's.
        """
        scorer, description = self._import_scorer(self.name, self.root_directory)
        if description.digest != self.digest:
            raise RefusedError(
                f"--scorer {self.name}: a worker's copy, in {description.root_directory}, differs "
                "from the driver's in its code, columns or version. Give every node the same "
                "files, and do not edit them during a scan."
            )
        return scorer

    @classmethod
    def _import_scorer(cls, name: str, directory: Path) -> tuple[Scorer, Self]:
        """Return an instance and its description. It adds `directory` to `sys.path`."""
        module_name, _, class_name = name.partition(":")
        if str(directory) not in sys.path:
            sys.path.append(str(directory))  # last, so that no file there shadows a library
        importlib.invalidate_caches()
        with report_scorer_errors(name, "cannot be imported"):
            module = importlib.import_module(module_name)
        if not (root_directory := _find_root_directory(module)):
            raise RefusedError(f"--scorer {name}: the module {module_name} has no .py file.")
        scorer_type = getattr(module, class_name, None)
        if not (isinstance(scorer_type, type) and issubclass(scorer_type, Scorer)):
            raise RefusedError(
                f"--scorer {name}: {module.__file__} has no subclass of scanner.Scorer named "
                f"{class_name}."
            )
        with report_scorer_errors(name, "cannot be instantiated"):
            scorer = scorer_type()
            _validate_declarations(scorer)
            declarations = repr([scorer.modality, scorer.version, *scorer.columns])
        description = cls(
            name=name,
            digest=compute_digest(read_sources(module_name, root_directory), declarations),
            columns=tuple(scorer.columns),
            root_directory=root_directory,
        )
        return scorer, description


def parse_scorer_names(arguments: ScorerArgument | Sequence[ScorerArgument]) -> list[str]:
    """Return MODULE:CLASS for each value of `--scorer`, without importing anything.

    Raises:
        RefusedError: A value has another form, or is a class that a worker cannot import.
    """
    if isinstance(arguments, str) or not isinstance(arguments, Sequence):
        arguments = [arguments]
    if [*arguments] == [NO_SCORERS]:
        return []
    names = []
    for argument in arguments:
        name = argument
        if isinstance(argument, type):
            name = f"{argument.__module__}:{argument.__qualname__}"
        if not isinstance(name, str) or not _is_scorer_name(name):
            raise RefusedError(
                "--scorer must be MODULE:CLASS, such as my_scorers:Sharpness for a top-level class "
                f"in my_scorers.py, or only {NO_SCORERS}, not {argument!r}."
            )
        if name.startswith("__main__:"):
            raise RefusedError(
                f"--scorer {name}: workers cannot import a class from a script or a notebook. "
                "Move it to a module."
            )
        names.append(name)
    return list(dict.fromkeys(names))


@contextmanager
def report_scorer_errors(name: str, failure: str) -> Iterator[None]:
    """Convert an exception from a user's code to a `RefusedError`, which is never retried.

    Args:
        name: The scorer's MODULE:CLASS.
        failure: Follows `name` in the message, such as "cannot be imported".

    Raises:
        RefusedError: The block raised anything but a GPU's out-of-memory error.
    """
    try:
        yield
    except (Exception, SystemExit) as error:  # a user's code may raise anything
        if isinstance(error, getattr(sys.modules.get("torch"), "OutOfMemoryError", ())):
            raise
        description = str(error) if isinstance(error, OSError) else describe_error(error)
        message = f"--scorer {name} {failure}: {description.rstrip('.')}{_describe_origin(error)}."
        module_prefix = f"{name.partition(':')[0]}."
        if isinstance(error, ModuleNotFoundError) and module_prefix.startswith(f"{error.name}."):
            message += (
                f" It must be installed, on PYTHONPATH or in the current directory, {Path.cwd()}. "
                "On a cluster, put it in the job's --working-dir."
            )
        raise RefusedError(message) from error


def _describe_origin(error: BaseException) -> str:
    """Return the user's file in the traceback of `error`, with its innermost line."""
    user_frames = [
        (frame.f_code.co_filename, line_number)
        for frame, line_number in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0]
        not in (PACKAGE_NAME, *sys.stdlib_module_names)
    ]
    if not user_frames:
        return ""
    file_name = user_frames[0][0]
    return f" ({file_name}, line {dict(user_frames)[file_name]})"


def _find_root_directory(module: ModuleType) -> Path | None:
    """Return the entry of `sys.path` that contains `module`, or None if it has no source file."""
    file = Path(getattr(module, "__file__", None) or "").absolute()
    if file.suffix != ".py" or not file.is_file():
        return None
    return file.parents[module.__name__.count(".") + (file.stem == "__init__")]


def _is_scorer_name(name: str) -> bool:
    module_name, _, class_name = name.partition(":")
    return class_name.isidentifier() and all(
        part.replace("-", "_").isidentifier() for part in module_name.split(".")
    )


def _validate_declarations(scorer: Scorer) -> None:
    modality, columns = getattr(scorer, "modality", None), getattr(scorer, "columns", None)
    if modality not in get_args(ScorerModality):
        raise ValueError(f"modality must be 'image', 'caption' or 'pair', not {modality!r}")
    if not (
        isinstance(columns, Sequence)
        and columns
        and all(isinstance(column, OutputColumn) for column in columns)
        and all(isinstance(text, str) for column in columns for text in column[:2])
    ):
        raise ValueError(
            f"columns must be a list of at least one OutputColumn(name, description), not {columns}"
        )
    if not isinstance(scorer.version, str | int):
        raise ValueError(f"version must be a string or an integer, not {scorer.version!r}")
