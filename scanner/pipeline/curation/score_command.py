"""`shardscan score`: adds columns to a finished run, from its stored image embeddings."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from scanner.errors import RefusedError
from scanner.models.heads.aesthetic import (
    download_aesthetic_file,
    parse_published_head,
    read_aesthetic_file,
)
from scanner.models.heads.classifier import CrossValidation, cross_validate, fit_classifier
from scanner.models.heads.head import Head, Layer
from scanner.models.heads.head_file import parse_head, read_head_bytes, validate_activation
from scanner.models.weights import ModelSpec
from scanner.pipeline.curation.column_names import validate_added_columns
from scanner.pipeline.curation.embeddings import load_image_whitening
from scanner.pipeline.curation.examples import read_examples
from scanner.pipeline.curation.score_stage import update_scores
from scanner.pipeline.curation.workers import open_run_with_pool
from scanner.runs.curation.files import write_named_by_content
from scanner.runs.curation.state import StoredScore
from scanner.runs.database import list_reserved_words
from scanner.runs.run import Run
from scanner.schema import CLUSTER_COLUMNS
from scanner.scorers.output_columns import COLUMN_NAME_PATTERN
from scanner.storage.location import Location, PathLike
from scanner.utils.logging import log_to_stderr
from scanner.utils.text import format_suggestion

AESTHETIC_COLUMN = "aesthetic_score"
MAX_PROMPT_LENGTH = 1_000


@dataclass(frozen=True, kw_only=True)
class ScoreSummary:
    """The result of `score`.

    Attributes:
        run: The run's directory or URL.
        columns: The description of each column that `score` has added, in this call or earlier.
        rows: The number of rows in the run.
        scored_rows: The number of rows that this call scored.
        validation: For each name in `examples`, the counts `yes` and `no`, and the cross-validated
            `precision` and `recall`.
        seconds: The duration of this call.
    """

    run: str
    columns: dict[str, str]
    rows: int
    scored_rows: int
    validation: dict[str, CrossValidation]
    seconds: float


class _Definition(NamedTuple):
    head: Head
    description: str


def score(
    run: PathLike,
    *,
    prompts: Mapping[str, str] | None = None,
    examples: Mapping[str, PathLike] | None = None,
    heads: Mapping[str, PathLike] | None = None,
    aesthetic: bool | PathLike = False,
    activation: str | None = None,
    normalize: bool = True,
    remove: str | Sequence[str] | None = None,
    workers: int | None = None,
    quiet: bool = False,
) -> ScoreSummary:
    """Add columns to a finished run's `scores` and `audit` views, without reading an image.

    The run stores each definition, so later scans score their new rows. A name that it already has
    is replaced. Repeating the call resumes it.

    Args:
        run: The run directory, as a path or URL.
        prompts: A text for each column, whose value is the cosine of the image with that text.
        examples: A CSV of rows marked yes or no for each column, whose value is the probability of
            yes under a classifier that is fitted on them.
        heads: The weights file of a linear or MLP head for each column.
        aesthetic: Add `aesthetic_score`. True downloads LAION's predictor, and a path is its file.
        activation: The function between the layers of `heads`: relu, gelu, silu, tanh, sigmoid or
            none. Defaults to relu, with a warning.
        normalize: Whether `heads` take embeddings of unit length.
        remove: The names of added columns to delete.
        workers: The number of worker processes. Defaults to enough to use all cores.
        quiet: Print warnings only.

    Returns:
        The run's added columns, and how well each classifier predicts its held-out examples.

    Raises:
        RefusedError: An argument or a file is invalid, or the run is unfinished, is in use, or has
            no image embeddings. The run is unchanged.
        StoppedError: The command stopped partway, and can be resumed.
    """
    start_time = time.monotonic()
    prompts, examples, heads = prompts or {}, examples or {}, heads or {}
    removed_names = [remove] if isinstance(remove, str) else [*(remove or ())]
    new_names = [
        *prompts,
        *examples,
        *heads,
        *([AESTHETIC_COLUMN] if aesthetic is not False else []),
    ]
    if not (new_names or removed_names):
        raise RefusedError("Specify --prompt, --examples, --head, --aesthetic or --remove.")
    validate_activation(activation)
    if (activation or not normalize) and not heads and isinstance(aesthetic, bool):
        raise RefusedError("--activation and --no-normalize describe the file of --head.")
    _validate_prompts(prompts)
    with log_to_stderr(quiet=quiet), open_run_with_pool(run, workers) as (opened_run, pool):
        whitening, model = load_image_whitening(opened_run), opened_run.state.config.model
        _validate_names(opened_run, new_names, removed_names)

        def parse_file(content: bytes, option: str) -> Head:
            input_size = len(whitening.mean)
            return parse_head(
                content, option, input_size, activation=activation, normalize=normalize
            )

        definitions, validation = {}, {}
        for name, path in heads.items():
            file = Location.parse(path)
            head = parse_file(read_head_bytes(file, f"--head {name}"), f"--head {name}={file}")
            definitions[name] = _Definition(head, f"The output of the head {file.name}.")
        if aesthetic is not False:
            content, description = _read_aesthetic_predictor(model, aesthetic)
            head = parse_published_head(content) or parse_file(content, "--aesthetic")
            definitions[AESTHETIC_COLUMN] = _Definition(head, description)
        for name, path in examples.items():
            vectors_ND, labels_N = read_examples(opened_run, whitening, name, Location.parse(path))
            validation[name] = cross_validate(vectors_ND, labels_N)
            description = f"The probability of yes, fitted on {len(labels_N):,} examples."
            definitions[name] = _Definition(fit_classifier(vectors_ND, labels_N), description)
        definitions |= _embed_prompts(model, prompts)  # last, because loading the model is slow

        scores = _store_definitions(opened_run, definitions, removed_names)
        scored_row_count = update_scores(opened_run, pool, scores)
    return ScoreSummary(
        run=opened_run.directory.url,
        columns={name: entry.description for entry in scores for name in entry.column_names},
        rows=opened_run.state.row_count,
        scored_rows=scored_row_count,
        validation=validation,
        seconds=time.monotonic() - start_time,
    )


def _validate_prompts(prompts: Mapping[str, str]) -> None:
    for name, text in prompts.items():
        if not 0 < len(text.strip()) <= MAX_PROMPT_LENGTH:
            raise RefusedError(
                f"--prompt {name} must have a text of 1 to {MAX_PROMPT_LENGTH:,} characters, "
                f"not {len(text.strip()):,}."
            )


def _validate_names(run: Run, new_names: list[str], removed_names: list[str]) -> None:
    reserved_words = list_reserved_words()
    for name in new_names:
        if not COLUMN_NAME_PATTERN.fullmatch(name):
            raise RefusedError(f"A column needs a snake_case NAME, such as is_food, not {name!r}.")
        if name in reserved_words or name in CLUSTER_COLUMNS.names:
            raise RefusedError(f"The NAME {name} is reserved. Use another, such as {name}_score.")
        if [*new_names, *removed_names].count(name) > 1:
            raise RefusedError(f"Two options have the NAME {name}.")
    validate_added_columns(run.state.config, new_names)
    stored_names = [entry.name for entry in run.state.curation.scores]
    for name in removed_names:
        if name not in stored_names:
            suggestion = format_suggestion(name, stored_names) if stored_names else "It has none."
            raise RefusedError(f"--remove {name}: `score` has added no such column. {suggestion}")


def _read_aesthetic_predictor(model: ModelSpec, aesthetic: bool | PathLike) -> tuple[bytes, str]:
    """Return the predictor's file, and the description of its column."""
    if isinstance(aesthetic, bool):
        return download_aesthetic_file(model), "LAION's aesthetic predictor. Higher is better."
    file = Location.parse(aesthetic)
    return read_aesthetic_file(
        model, file
    ), f"The aesthetic predictor {file.name}. Higher is better."


def _embed_prompts(model: ModelSpec, prompts: Mapping[str, str]) -> dict[str, _Definition]:
    if not prompts:
        return {}
    from scanner.models.clip.query_embedding import QueryEmbedder  # imports torch

    embedder, definitions = QueryEmbedder(model), {}
    for name, prompt in prompts.items():  # one at a time, so that a head depends on no other
        text = prompt.strip().encode(errors="replace").decode()
        embedding_1D = embedder.embed_texts([text])
        head = Head((Layer.create(embedding_1D / np.linalg.norm(embedding_1D)),))
        definitions[name] = _Definition(head, f"The cosine of the image with “{text}”.")
    return definitions


def _store_definitions(
    run: Run, definitions: Mapping[str, _Definition], removed_names: Sequence[str]
) -> tuple[StoredScore, ...]:
    """Write the new heads, and return them with the run's remaining ones."""
    scores = {
        entry.name: entry for entry in run.state.curation.scores if entry.name not in removed_names
    }
    for name, (head, description) in definitions.items():
        scores[name] = StoredScore(
            name=name,
            description=description.encode(errors="replace").decode(),
            file_name=write_named_by_content(run.heads_directory, head.to_bytes(), "safetensors"),
            output_count=head.output_count,
        )
    column_names = [name for entry in scores.values() for name in entry.column_names]
    validate_added_columns(run.state.config, column_names)
    if repeated_names := [name for name in column_names if column_names.count(name) > 1]:
        raise RefusedError(f"Two heads would write the column {repeated_names[0]}. Rename one.")
    return (*scores.values(),)
