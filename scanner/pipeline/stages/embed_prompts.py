"""Embeds the class prompts, and WordNet's candidate labels once per model."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import RootModel

from scanner.checks.class_prompts import (
    PROMPT_TEMPLATES,
    ClassEmbeddings,
    build_candidate_prompts,
    build_class_prompts,
)
from scanner.errors import StorageError
from scanner.execution.worker import LONG_TASK_TIMEOUT_SECONDS, WorkerContext
from scanner.models.hub import get_cache_directory
from scanner.models.weights import ModelSpec
from scanner.pipeline.context import PipelineContext
from scanner.pipeline.worker.initializer import get_model_worker
from scanner.storage.location import Location
from scanner.utils.concurrency import map_in_threads
from scanner.utils.hashing import compute_digest

logger = logging.getLogger(__name__)

PROMPTS_PER_TASK = 2_048
EMBEDDINGS_TENSOR_KEY = ""


class PromptList(RootModel[list[str]], frozen=True):
    """The texts that a `PromptEmbeddingStage` embeds."""


@dataclass(frozen=True, kw_only=True)
class PromptEmbeddingStage:
    """Embeds the texts in `prompts_file`. A task is a range of their indices.

    Attributes:
        directory: Holds the stage's files.
        key: A digest of the model and the prompts, which prefixes the file names.
    """

    timeout_seconds: ClassVar[float] = LONG_TASK_TIMEOUT_SECONDS

    directory: Location
    key: str

    @property
    def prompts_file(self) -> Location:
        """The stored `PromptList`."""
        return self.directory / f"{self.key}_phrases.json"

    def get_embeddings_file(self, task: range) -> Location:
        """Return the output of `task`, whose existence marks the task as finished."""
        return self.directory / f"{self.key}_phrases_{task.start}_{task.stop}.safetensors"

    def run_task(self, task: range, context: WorkerContext) -> None:
        """Embed the prompts whose indices are in `task`."""
        prompts = self.prompts_file.read_model(PromptList).root[task.start : task.stop]
        tensors = {EMBEDDINGS_TENSOR_KEY: get_model_worker(context).embed_texts(prompts)}
        self.get_embeddings_file(task).write_bytes(safetensors.numpy.save(tensors))


def embed_class_prompts(
    context: PipelineContext, model: ModelSpec, class_names: Sequence[str]
) -> NDArray[Any]:
    """Return `ClassEmbeddings.prompts_KCD`. The arguments are those of `embed_classes`."""
    class_prompts = build_class_prompts(class_names)
    embeddings_ND = _embed_prompts(context, model, class_prompts, "Embedding the classes")
    return embeddings_ND.reshape(len(PROMPT_TEMPLATES), len(class_names), -1)


def embed_classes(
    context: PipelineContext, model: ModelSpec, class_names: Sequence[str]
) -> ClassEmbeddings:
    """Embed the prompts of each class, and the candidates for negative labels.

    The candidates' embeddings are cached in `$XDG_CACHE_HOME/shardscan`.

    Args:
        context: A context whose workers have been started with `model`.
        model: Identifies the embeddings in file names.
        class_names: The names in `--classes`.
    """
    prompts_KCD = embed_class_prompts(context, model, class_names)
    return ClassEmbeddings(prompts_KCD, _embed_candidates(context, model))


def _embed_candidates(context: PipelineContext, model: ModelSpec) -> dict[str, NDArray[Any]]:
    prompts_by_kind = build_candidate_prompts()
    cache_directory = get_cache_directory()
    cache_key = compute_digest(model.identity, prompts_by_kind)
    cache_file = cache_directory / f"words-{cache_key}.safetensors"
    with suppress(StorageError, safetensors.SafetensorError):  # the cache is missing or corrupt
        return safetensors.numpy.load(cache_file.read_bytes())
    logger.info("Embedding WordNet's words, once for each model, into %s.", cache_directory)
    embeddings = {
        kind: _embed_prompts(context, model, prompts, f"Embedding {kind}").astype(np.float16)
        for kind, prompts in prompts_by_kind.items()
    }
    with suppress(StorageError):  # a read-only cache directory only costs time
        cache_file.write_bytes(safetensors.numpy.save(embeddings))
    return embeddings


def _embed_prompts(
    context: PipelineContext, model: ModelSpec, prompts: list[str], label: str
) -> NDArray[Any]:
    stage = PromptEmbeddingStage(
        directory=context.scratch_directory, key=compute_digest(model.identity, prompts)
    )
    tasks = [
        range(start, min(start + PROMPTS_PER_TASK, len(prompts)))
        for start in range(0, len(prompts), PROMPTS_PER_TASK)
    ]
    stored_names = set(stage.directory.list_names())
    pending_tasks = [
        task for task in tasks if stage.get_embeddings_file(task).name not in stored_names
    ]
    if pending_tasks:
        stage.prompts_file.write_model(PromptList(prompts))
        context.run_task_stage(stage, [pending_tasks], label, total=len(prompts), unit="prompts")
    contents = map_in_threads(Location.read_bytes, map(stage.get_embeddings_file, tasks))
    return np.concatenate(
        [safetensors.numpy.load(data)[EMBEDDINGS_TENSOR_KEY] for data in contents]
    )
