"""A worker with an unsupported GPU, or with too little GPU memory, simulated on the CPU."""

import gc

import pyarrow.parquet as pq
import pytest
import torch

from scanner.execution.failures import Failure, FailureKind
from scanner.execution.storage_probe import StorageProbe
from scanner.execution.worker import WorkerActor, WorkerConfig
from scanner.models.batch_size import OUT_OF_MEMORY_WARNING
from scanner.models.weights import resolve_model
from scanner.pipeline.worker.initializer import ModelInitializer
from scanner.pipeline.worker.model_worker import ModelWorker
from scanner.pipeline.worker.reference_evaluator import ReferenceEvaluator
from scanner.storage.location import Location
from tests.loaders import CPU, create_row_range, create_score_stage
from tests.models.support import get_warnings


@pytest.mark.parametrize("require_gpu", [False, True])
def test_gpu_without_kernels_falls_back_to_the_cpu_unless_required(
    tmp_path, tiny_model, monkeypatch, caplog, require_gpu
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr("threadpoolctl.threadpool_limits", lambda *_: None)
    (lease_path := tmp_path / "lease").touch()
    config = WorkerConfig(
        use_gpu=True,
        thread_count=2,
        storage_probe=StorageProbe(input_sizes={}, lease_file=Location.parse(lease_path)),
        initializer=ModelInitializer(resolve_model(str(tiny_model)), require_gpu=require_gpu),
    )
    reply = WorkerActor().start(config)
    messages = [reply.message] if require_gpu else get_warnings(caplog)
    assert ["no kernels for compute capability 7.0" in message for message in messages] == [True]
    if require_gpu:
        assert reply.kind is FailureKind.FATAL
    else:
        assert reply.description == "the CPU (float32)"


def test_out_of_memory_reduces_the_scoring_batch_size(
    tmp_path, tiny_model, reference, monkeypatch, caplog
):
    task = (create_row_range(tmp_path, range(90)),)
    worker, score_batch = (
        ModelWorker(resolve_model(str(tiny_model)), CPU, 1),
        ReferenceEvaluator.score_batch,
    )

    def score_task(max_row_count):
        def score_with_memory_limit(evaluator, features, **options):
            if len(features) > max_row_count:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return score_batch(evaluator, features, **options)

        monkeypatch.setattr(ReferenceEvaluator, "score_batch", score_with_memory_limit)
        output_directory = tmp_path / f"scores-{max_row_count}"
        result = worker.run_row_task(task, create_score_stage(output_directory, reference))
        return pq.read_table(output_directory / result.written_parts[0].part.name)

    expected = score_task(1_000)
    assert get_warnings(caplog) == []
    assert score_task(20) == expected
    assert get_warnings(caplog) == [OUT_OF_MEMORY_WARNING]
    with pytest.raises(torch.OutOfMemoryError) as raised:
        score_task(0)
    assert Failure.from_exception(raised.value).kind is FailureKind.RETRYABLE, "no row is bisected"
