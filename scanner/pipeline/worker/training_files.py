"""The files through which the driver and a worker coordinate a denoiser's training. No torch."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from scanner.storage.location import Location
from scanner.storage.metadata import StoredModel


class TrainingPlan(StoredModel):
    """The training data, which the driver writes.

    Attributes:
        files: The names of the sample's parts.
        digests: The `image_digest` of each image to use.
    """

    files: list[str]
    digests: list[int]


class TrainingResults(StoredModel):
    """The outcome of a finished training, which the worker writes last.

    Attributes:
        digest: The digest of the weights file.
        errors: The finite reconstruction errors of the held-out images.
    """

    digest: str
    errors: list[float]


class Checkpoint(NamedTuple):
    """The position of a stored checkpoint. A later one compares greater."""

    global_step: int = 0
    completed_epochs: int = 0


@dataclass(frozen=True, kw_only=True)
class TrainingFiles:
    """The locations of one training's files.

    Attributes:
        sample_directory: Holds the parts that the plan names.
        directory: Holds all other files.
        key: A digest of the training's inputs, which prefixes the file names.
    """

    sample_directory: Location
    directory: Location
    key: str

    @property
    def plan_file(self) -> Location:
        """The stored `TrainingPlan`."""
        return self.directory / f"{self.key}_plan.json"

    @property
    def weights_file(self) -> Location:
        """The final weights."""
        return self.directory / f"{self.key}_weights.safetensors"

    @property
    def results_file(self) -> Location:
        """The stored `TrainingResults`, whose existence marks the training as finished."""
        return self.directory / f"{self.key}_results.json"

    def get_checkpoint_file(self, checkpoint: Checkpoint) -> Location:
        """Return the file that holds the weights and optimizer state at `checkpoint`."""
        global_step, completed_epochs = checkpoint
        return self.directory / f"{self.key}_at_{global_step}_{completed_epochs}.safetensors"

    def list_checkpoints(self) -> list[Checkpoint]:
        """Return the stored checkpoints, in any order."""
        pattern = re.compile(rf"{self.key}_at_(\d+)_(\d+)\.safetensors")
        matches = filter(None, map(pattern.fullmatch, self.directory.list_names()))
        return [Checkpoint(*map(int, match.groups())) for match in matches]

    def find_latest_checkpoint(self) -> Checkpoint:
        """Return the latest stored checkpoint, or step 0 if there is none."""
        return max(self.list_checkpoints(), default=Checkpoint())
