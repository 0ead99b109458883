"""Identifies pretrained diffusion weights, on the hub or in a directory. Imports no torch."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from scanner.errors import RefusedError, describe_error
from scanner.models.hub import compute_files_digest, download_file, is_hub_name

DOWNLOAD_HINT = "Copy the hub cache from a machine that has it, or pass a directory instead."


class PretrainedSpec(BaseModel, frozen=True, extra="forbid"):
    """A diffusers pipeline's exact weights. Runs and references store its fields.

    Attributes:
        source: A hub repository, or the absolute path of a pipeline directory.
        revision: The repository's commit hash, or a digest of the directory's files.
        side: The width and height of the pipeline's images, in pixels.
    """

    source: str
    revision: str
    side: int

    def __str__(self) -> str:
        return f"{self.source} (weights {self.revision[:8]})"

    def _locate_files(self, file_names: Sequence[str]) -> Path:
        """Return the local directory that holds `file_names`, after a download if necessary."""
        directory = Path(self.source)
        if not directory.is_absolute():
            for name in file_names:
                file = download_file(self.source, [name], self.revision, DOWNLOAD_HINT)
            return file.snapshot_directory
        paths = [directory / name for name in file_names]
        if not all(map(Path.is_file, paths)) or compute_files_digest(paths) != self.revision:
            raise RefusedError(
                f"The weights in {directory} are missing, or have changed since the reference was "
                "created. Restore them, or fit a new reference."
            )
        return directory


class PipelineFiles:
    """Finds the files of the pipeline that an option names. A repository stays at one commit.

    Args:
        option: The option, for messages.
        name: Its value: a hub repository, or the path of a directory.
        example: A hub repository that the option accepts, for messages.

    Attributes:
        source: The value of `PretrainedSpec.source`.

    Raises:
        RefusedError: `name` is neither a directory nor a hub name.
    """

    def __init__(self, option: str, name: str, example: str) -> None:
        self._description, self._commit = f"{option} {name}", ""
        self._directory = Path(name).expanduser().resolve()
        self._is_local = self._directory.is_dir()
        if not (self._is_local or is_hub_name(name)):
            raise self.build_error(f"is neither a directory nor a hub name such as {example}.")
        self.source = str(self._directory) if self._is_local else name

    def build_error(self, problem: str) -> RefusedError:
        """Return an error for a `problem` whose subject is the option and its value."""
        return RefusedError(f"{self._description} {problem}")

    def find_file(self, *alternatives: str) -> str:
        """Return the first of `alternatives` that the pipeline has, and download it if necessary.

        Raises:
            RefusedError: The pipeline has none of them, or the download failed.
        """
        if not self._is_local:
            file = download_file(self.source, alternatives, self._commit or None, DOWNLOAD_HINT)
            self._directory, self._commit = file.snapshot_directory, file.commit
            return file.name
        for name in alternatives:
            if (self._directory / name).is_file():
                return name
        raise self.build_error(
            f"is not a pipeline in the diffusers format: it has no {alternatives[0]}."
        )

    def read_config(self, file_name: str) -> dict[str, Any]:
        """Return the JSON object in a file, without diffusers' own keys other than `_class_name`.

        Raises:
            RefusedError: The file is missing, or holds no JSON object.
        """
        self.find_file(file_name)
        try:
            items = json.loads((self._directory / file_name).read_bytes()).items()
        except (ValueError, AttributeError) as error:
            problem = f"has an invalid {file_name}: {describe_error(error)}"
            raise self.build_error(problem) from error
        return {key: value for key, value in items if key[:1] != "_" or key == "_class_name"}

    def compute_revision(self, file_names: Sequence[str]) -> str:
        """Return `PretrainedSpec.revision`. `find_file` or `read_config` must come first."""
        return self._commit or compute_files_digest(
            [self._directory / self.find_file(name) for name in file_names]
        )
