"""The per-shard counts and score moments that depend on no other shard."""

import math

import pyarrow as pa
import pyarrow.compute as pc

from scanner.runs.aggregator import Aggregator

COMPARED_SCORES = ("image_norm", "caption_norm", "clip_score", "recon_error", "ood_score")
STD_DECIMALS = 12  # so that the rounding error of a constant score's mean is no deviation
_MOMENT_COLUMNS = ", ".join(
    f"count({score}) AS {score}_count, sum({score}) AS {score}_sum, "
    f"var_pop({score}) AS {score}_variance"
    for score in COMPARED_SCORES
)


def load_shard_totals(aggregator: Aggregator) -> pa.Table:
    """Return a row of additive totals for each shard and each block that has some of its rows.

    The columns are `shard`, `unreadable_count`, `tested_label_count`, and those that
    `compute_moments` reads.
    """
    label_column = aggregator.run.state.config.output_names["label_error_probability"]
    sql = f"""\
SELECT shard, count(*) FILTER (status <> 'ok') AS unreadable_count,
       count({label_column}) AS tested_label_count, {_MOMENT_COLUMNS}
FROM scores GROUP BY shard"""
    return aggregator.cache.load_manifest_table(
        "totals",
        (sql, aggregator.block_inputs),
        lambda: pa.concat_tables(aggregator.query_blocks("totals", sql)),
    )


def compute_moments(shard_totals: pa.Table, score: str) -> tuple[dict[str, float], float | None]:
    """Merge the moments of one of COMPARED_SCORES in the result of `load_shard_totals`.

    Returns:
        The mean in each shard that has a value, with "" for the whole dataset, and the dataset's
        standard deviation, which is None without a value.
    """
    names = ["count", "sum", "variance"]
    table = shard_totals.select(["shard", *(f"{score}_{name}" for name in names)])
    table = table.rename_columns(["shard", *names]).filter(pc.field("count") > 0)
    if not len(table):
        return {}, None
    counts, sums, variances = (table[name].to_numpy() for name in names)
    mean = float(sums.sum() / counts.sum())
    variance = (counts * (variances + (sums / counts - mean) ** 2)).sum() / counts.sum()
    by_shard = table.group_by("shard").aggregate([("count", "sum"), ("sum", "sum")]).to_pylist()
    means = {row["shard"]: row["sum_sum"] / row["count_sum"] for row in by_shard}
    return means | {"": mean}, round(math.sqrt(variance), STD_DECIMALS)
