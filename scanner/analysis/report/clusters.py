"""Describes the largest clusters of a run: their names, their rows and their mix."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import regex

from scanner.analysis.report.queries import ROW_COLUMNS
from scanner.analysis.report.schema import Cluster, Clusters, Row
from scanner.checks.methods.caption_pii import mask_pii
from scanner.runs.aggregator import Aggregator
from scanner.runs.curation.cluster_sql import REDUNDANT_COUNTS_SQL
from scanner.utils.redaction import redact_credentials

MAX_CLUSTER_COUNT = 12
EXAMPLE_COUNT = 6
SAMPLE_ROWS = 200  # of each of those clusters, and of all others together
OTHER_CLUSTERS = -1
NAME_WORD_COUNT = 3
# A word of a name is in at least this fraction of the cluster's rows, and this many times as
# frequent in the cluster as outside it.
MIN_WORD_FRACTION, MIN_WORD_LIFT = 0.1, 3
WORD_PATTERN = regex.compile(r"\b\p{L}[\p{L}\p{M}]{2,24}\b")
STOP_WORD_PATTERN = regex.compile(
    "the|and|are|with|for|from|that|this|its|his|her|their|has|some|one|two|next|near|while|into"
    "|other|there|photo|picture|image"
)


def describe_clusters(aggregator: Aggregator) -> tuple[Clusters, dict[str, str]]:
    """Return the section `clusters` of a run that has them, and its SQL by name."""
    state = aggregator.run.state

    def query_run(table_name: str, sql: str) -> list[dict[str, Any]]:
        inputs = (sql, state.curation.content_keys, aggregator.block_inputs)
        table = aggregator.cache.load_manifest_table(
            table_name, inputs, lambda: aggregator.query_all_parts(sql)
        )
        return list(table.to_pylist())

    names = state.config.output_names
    largest_sql = f"""\
SELECT cluster_id, count(*) AS rows, histogram({names["content_type"]}) AS content_types,
  histogram({names["language"]}) AS languages
FROM scores WHERE cluster_id IS NOT NULL
GROUP BY cluster_id ORDER BY rows DESC, cluster_id LIMIT {MAX_CLUSTER_COUNT}"""
    largest = query_run("clusters", largest_sql)
    (counts,) = query_run("redundant", REDUNDANT_COUNTS_SQL)
    samples, word_sets = defaultdict(list), defaultdict(list)
    for row in query_run("members", _build_sample_sql(largest)) if largest else ():
        cluster_id, label = row.pop("sample_id"), row.pop("label_class")
        samples[cluster_id].append(row)
        word_sets[cluster_id].append(_extract_words(f"{row['caption'] or ''} {label or ''}"))

    def build_cluster(entry: dict[str, Any]) -> Cluster:
        cluster_id, content_types = entry["cluster_id"], _sort_counts(entry["content_types"])
        others = [words for key, sets in word_sets.items() if key != cluster_id for words in sets]
        name = ", ".join(select_distinctive_words(word_sets[cluster_id], others))
        return Cluster(
            cluster_id=cluster_id,
            name=name or next(iter(content_types), "unnamed"),
            rows=entry["rows"],
            content_types=content_types,
            languages=_sort_counts(entry["languages"]),
            examples=[Row(**row) for row in samples[cluster_id][:EXAMPLE_COUNT]],
        )

    clusters = Clusters(
        count=counts.pop("clusters"),
        rows=counts.pop("rows"),
        redundant_rows=counts,
        largest=[*map(build_cluster, largest)],
    )
    return clusters, {"clusters": largest_sql, "redundant_rows": REDUNDANT_COUNTS_SQL}


def select_distinctive_words(members: Sequence[set[str]], others: Sequence[set[str]]) -> list[str]:
    """Return the words that best set the rows of a cluster apart from other rows.

    A word's score is p·log(p / q), for the fractions p of `members` and q of `others` that have it.
    q is smoothed, so that it is small and positive for a word that `others` lack.
    """
    counts = Counter(word for words in members for word in words)
    other_counts = Counter(word for words in others for word in words)
    scores = {}
    for word, count in counts.items():
        fraction = count / len(members)
        lift = fraction * (len(others) + SAMPLE_ROWS) / (other_counts[word] + 1)
        if count > 1 and fraction >= MIN_WORD_FRACTION and lift >= MIN_WORD_LIFT:
            scores[word] = fraction * math.log(lift)
    words: list[str] = []
    for word in sorted(scores, key=lambda word: (-scores[word], word)):
        if not any(word.startswith(other) or other.startswith(word) for other in words):  # plurals
            words.append(word)
    return words[:NAME_WORD_COUNT]


def _build_sample_sql(largest: Sequence[dict[str, Any]]) -> str:
    stride = largest[-1]["rows"] // (2 * SAMPLE_ROWS) + 1
    cluster_ids = [entry["cluster_id"] for entry in largest]
    return f"""\
FROM (
  SELECT unnest(min_by(members, hash(shard, row), {SAMPLE_ROWS}), recursive := true) FROM (
    SELECT {ROW_COLUMNS}, label_class,
      if(cluster_id IN {cluster_ids}, cluster_id, {OTHER_CLUSTERS}) AS sample_id
    FROM scores WHERE cluster_id IS NOT NULL AND hash(shard, row) % {stride} = 0
  ) AS members GROUP BY sample_id
) ORDER BY hash(shard, row)"""


def _extract_words(text: str) -> set[str]:
    words = WORD_PATTERN.findall(mask_pii(redact_credentials(text)).replace("_", " ").lower())
    return {word for word in words if not STOP_WORD_PATTERN.fullmatch(word)}


def _sort_counts(histogram: Sequence[tuple[str, int]] | None) -> dict[str, int]:
    return dict(sorted(histogram or (), key=lambda item: (-item[1], item[0])))
