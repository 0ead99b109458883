"""The columns of the built-in scorers. Imports no torch."""

import pyarrow as pa

from scanner.schema import AUDIT, FEATURES
from scanner.scorers.methods import SCORERS
from scanner.scorers.output_columns import build_output_schema

SCORER_COLUMNS = build_output_schema(
    ((f"scorer {type(scorer).__name__}", scorer.columns) for scorer in SCORERS),
    reserved_names=[*AUDIT.names, *FEATURES.names],
)
# What a worker extracts from a row without a reference. The files in `sample/` store it.
SCORED_FEATURES = pa.schema([*FEATURES, *SCORER_COLUMNS])
