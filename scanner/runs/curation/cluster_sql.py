"""The summary of the cluster columns, which `cluster` prints and the report shows."""

SIMILARITY_THRESHOLDS = (0.9, 0.95, 0.99)
_REDUNDANT_COLUMNS = ",\n".join(
    f'  count(*) FILTER (nearest_similarity >= {threshold}) AS "{threshold}"'
    for threshold in SIMILARITY_THRESHOLDS
)
REDUNDANT_COUNTS_SQL = f"""\
SELECT count(cluster_id) AS rows, count(DISTINCT cluster_id) AS clusters,
{_REDUNDANT_COLUMNS}
FROM scores"""
