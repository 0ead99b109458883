"""Raises the default limits by what an upgrade of the recipe has flagged in unchanged rows.

The allowances are measured against the last baseline of the earlier recipe. Each later snapshot
stores a copy, so they outlive that baseline, and do not grow with the nightly additions.
"""

import json
import logging
from collections.abc import Sequence
from typing import Self

import numpy as np
from pydantic import Field

from scanner.analysis.gate.baseline import BaselineChanges
from scanner.runs.inventory import read_bytes_if_present
from scanner.runs.run import Run
from scanner.schema import Floats
from scanner.storage.metadata import StoredModel

logger = logging.getLogger(__name__)

ALLOWANCES_FILE_NAME = "allowances.json"
# A shard's allowance extends to its new rows, up to as many as it had unchanged ones.
MIN_UNCHANGED_FRACTION = 0.5


class Allowances(StoredModel):
    """Fractions of rows, by reason, that are added to the default limits.

    Attributes:
        dataset: For the whole dataset, and for each shard that `shards` lacks.
        shards: For each shard that had unchanged rows, by name.
    """

    dataset: dict[str, float] = Field(default_factory=dict)
    shards: dict[str, dict[str, float]] = Field(default_factory=dict)

    @classmethod
    def find(cls, snapshot: Run | None) -> Self | None:
        """Return the allowances that `snapshot` stores, or None if it has no valid ones."""
        if snapshot is None or not snapshot.state.is_snapshot:
            return None
        file = snapshot.directory / ALLOWANCES_FILE_NAME
        if not (content := read_bytes_if_present(file)):
            return None
        try:
            return cls.model_validate(json.loads(content))  # a shard name may not be UTF-8
        except ValueError:
            logger.warning("Ignoring %s, which is damaged.", file)
            return None

    def save(self, snapshot: Run) -> None:
        """Store the allowances in `snapshot`, unless there are none."""
        if self.dataset:
            (snapshot.directory / ALLOWANCES_FILE_NAME).write_model(self)

    def get_fractions(self, reason: str, shard_names: Sequence[str]) -> Floats:
        """Return each shard's allowance for `reason`. The name "" is the whole dataset."""
        return np.array(
            [self.shards.get(name, self.dataset).get(reason, 0) for name in shard_names], float
        )

    def apply_changes(self, changes: BaselineChanges) -> Self:
        """Return the allowances of a run, given those of its baseline.

        An upgrade adds the reasons that unchanged rows have gained. Otherwise, only a shard that
        was rewritten from the baseline's rows gets a new allowance, so resharding fails no night.
        """
        dataset, shards = dict(self.dataset), dict(self.shards)
        unchanged_count = sum(rows.unchanged_count for rows in changes.unchanged_rows.values())
        for shard, rows in changes.unchanged_rows.items():
            row_count = max(rows.unchanged_count, MIN_UNCHANGED_FRACTION * rows.total_count)
            fractions = {reason: count / row_count for reason, count in rows.reason_counts.items()}
            if changes.is_upgrade:
                shards[shard] = shard_fractions = dict(shards.get(shard, self.dataset))
                for reason, count in rows.reason_counts.items():
                    shard_fractions[reason] = shard_fractions.get(reason, 0) + fractions[reason]
                    dataset[reason] = dataset.get(reason, 0) + count / unchanged_count
            elif shard not in changes.changed_shards:
                shards[shard] = {reason: fractions.get(reason, 0) for reason in self.dataset}
        return type(self)(dataset=dataset, shards=shards)
