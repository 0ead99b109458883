"""The versioned JSON file that identifies each kind of directory that shardscan writes."""

import json
from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict, ValidationError

from scanner.errors import RefusedError
from scanner.storage.location import Location, describe_validation_error

FORMAT_VERSION = 1

RUN_METADATA_NAME = "shardscan-run.json"
REFERENCE_METADATA_NAME = "shardscan-reference.json"
FIT_METADATA_NAME = "shardscan-fit.json"  # exists only while a fit is unfinished
# Shard discovery skips a directory that contains one of these.
NON_DATA_METADATA_NAMES = (RUN_METADATA_NAME, REFERENCE_METADATA_NAME, FIT_METADATA_NAME)
# An export is itself a data set. Arrow and Spark ignore names that start with an underscore.
EXPORT_METADATA_NAME = "_shardscan-export.json"


class StoredModel(BaseModel):
    """The base class of immutable models that are stored as JSON.

    The JSON keys are part of the stored format. To rename a field, keep its key as an alias.
    """

    model_config = ConfigDict(
        frozen=True, validate_by_name=True, validate_by_alias=True, serialize_by_alias=True
    )


@dataclass(frozen=True)
class MetadataFile[Model: BaseModel]:
    """Reads and writes one kind of metadata file.

    Attributes:
        name: The file's name within its directory.
        model_type: The model of every key except "format_version".
        format_version: The version that is written, and the only one that is read.
    """

    name: str
    model_type: type[Model]
    format_version: int = FORMAT_VERSION

    def exists(self, directory: Location) -> bool:
        """Return whether `directory` is a directory that contains this file."""
        return directory.get_entry_type() == "directory" and (directory / self.name).exists()

    def read(self, directory: Location) -> Model | None:
        """Read and validate the file in `directory`.

        Returns:
            The file's content, or None if the file does not exist.

        Raises:
            RefusedError: The file has another format version, or is not valid.
            StorageError: The file cannot be read.
        """
        if not self.exists(directory):
            return None
        file = directory / self.name
        try:
            fields = json.loads(file.read_bytes())
        except ValueError as error:
            raise _build_damaged_file_error(file, f"invalid JSON: {error}") from error
        if not isinstance(fields, dict) or "format_version" not in fields:
            raise _build_damaged_file_error(file, "it has no format_version")
        if (version := fields.pop("format_version")) != self.format_version:
            raise RefusedError(
                f"{file} has format version {version}, but this shardscan reads version "
                f"{self.format_version}. Upgrade shardscan."
            )
        try:
            # Not `model_validate_json`, which rejects the lone surrogates of a non-UTF-8 path.
            return self.model_type.model_validate(fields)
        except ValidationError as error:
            raise _build_damaged_file_error(file, describe_validation_error(error)) from error

    def write(self, directory: Location, model: Model) -> None:
        """Write `model` and the format version atomically to the file in `directory`."""
        fields = model.model_dump(mode="json", by_alias=True)
        (directory / self.name).write_json({"format_version": self.format_version} | fields)

    def remove(self, directory: Location) -> None:
        """Remove the file from `directory`, if it exists."""
        directory.remove_files([self.name])


def _build_damaged_file_error(file: Location, problem: str) -> RefusedError:
    return RefusedError(
        f"{file} is damaged: {problem}. Restore the file, or start again in a new directory."
    )
