"""Counts the rows that match each SQL condition under a policy's `where`."""

from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc

from scanner.analysis.shard_stats import Counts
from scanner.errors import DamagedRunError, RefusedError
from scanner.runs.aggregator import Aggregator
from scanner.runs.database import find_syntax_error, open_database
from scanner.runs.run import Run


def validate_conditions(conditions: Sequence[str], run: Run | None) -> None:
    """Parse each condition and, given a run that is intact, bind it to the run's columns.

    Raises:
        RefusedError: A condition is invalid.
    """
    for condition in conditions:
        sql = _build_counts_sql([condition])
        if message := find_syntax_error(sql):
            raise _build_error(condition, message)
        try:
            if run:
                with open_database(run) as database:
                    database.execute(f"DESCRIBE {sql}")
        except DamagedRunError:  # which a scan repairs
            continue
        except RefusedError as error:
            raise _build_error(condition, str(error)) from None


def count_conditions(aggregator: Aggregator, conditions: Sequence[str]) -> dict[str, Counts]:
    """Return each condition's row count in each shard of the manifest. It reads every part.

    Raises:
        RefusedError: A condition is invalid.
    """
    if not conditions:
        return {}
    validate_conditions(conditions, aggregator.run)
    table = aggregator.query_all_parts(_build_counts_sql(conditions))
    shard_names = aggregator.views.manifest["shard"].combine_chunks()
    counts_CS = np.zeros((len(conditions), len(shard_names)), np.int64)
    counts_CS[:, pc.index_in(table["shard"], shard_names).to_numpy()] = table.columns[1:]
    return dict(zip(conditions, counts_CS, strict=True))


def _build_counts_sql(conditions: Sequence[str]) -> str:
    """Each condition is on separate lines, because it may end in a SQL comment."""
    columns = (
        f"count(*) FILTER (WHERE\n{condition}\n) AS count_{index}"
        for index, condition in enumerate(conditions)
    )
    return f"SELECT shard, {', '.join(columns)} FROM audit GROUP BY shard"


def _build_error(condition: str, message: str) -> RefusedError:
    return RefusedError(f"Invalid condition {condition!r} in --policy.\n{message}")
