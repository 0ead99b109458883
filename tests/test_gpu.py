"""Workers, fits and scans on a real GPU. Run with `pytest -m gpu`. They need no Ray cluster."""

import gc
from contextlib import contextmanager, suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import scanner
from benchmarks import fidelity
from benchmarks.baselines import compute_agreement, load_paper_reference, read_score_files
from benchmarks.precision import read_reasons
from benchmarks.tiny_model import save_tiny_pipeline
from scanner.checks.features import RawFeatures
from scanner.checks.reference.store import Reference
from scanner.data.sample_images import SAMPLE_CAPTIONS, read_sample_image
from scanner.execution import dispatcher
from scanner.models.batch_size import OUT_OF_MEMORY_WARNING
from scanner.models.clip import cuda_encoder, execution_paths
from scanner.models.clip.embedder import Embedder
from scanner.models.weights import PINNED_MODELS
from scanner.pipeline.loading.gpu_decoding import MAX_MEAN_ERROR, create_gpu_decoders
from scanner.pipeline.worker import model_worker
from scanner.pipeline.worker.reference_evaluator import ReferenceEvaluator
from scanner.runs.parts import RowRange
from scanner.scorers.columns import SCORER_COLUMNS
from scanner.storage.location import Location
from tests.data.decoding.jpeg_samples import (
    BASELINE_JPEGS,
    NON_BASELINE_JPEGS,
    generate_mutated_jpegs,
    make_jpeg,
)
from tests.layouts import discover_dataset
from tests.loaders import (
    create_process_loader,
    create_row_range,
    create_score_stage,
    create_thread_loader,
    extract_table,
    get_files,
    load_crops,
)
from tests.models.support import get_warnings
from tests.scorers.support import EXAMPLE_NAME, write_documented_example
from tests.support import WORDS, write_shard

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda")
WORKER_WARNING_LOGGER = dispatcher.logger.name  # it logs the warnings that workers return


@pytest.fixture(autouse=True)
def _require_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and pytest -m gpu")


@contextmanager
def limit_memory(extra_bytes):
    """Let torch reserve only `extra_bytes` more than it has now."""
    gc.collect()
    torch.cuda.empty_cache()
    allowed_bytes = torch.cuda.memory_reserved() + extra_bytes
    torch.cuda.set_per_process_memory_fraction(allowed_bytes / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@contextmanager
def exhaust_memory():
    with limit_memory(-100 << 20):
        blocks = []
        with suppress(torch.OutOfMemoryError):
            while True:  # fills the free blocks of the memory that torch has reserved
                blocks.append(torch.empty(16 << 20, dtype=torch.uint8, device="cuda"))
        yield


def test_gpu_decoding_matches_cpu_decoding(tmp_path, caplog):
    embedder, decoded_files = Embedder(PINNED_MODELS["ViT-B-32"], GPU, 2), []
    decoders = create_gpu_decoders(embedder.cropper, 1)
    assert get_warnings(caplog) == []
    if not decoders:
        pytest.skip("this GPU has no JPEG engines")

    def decode_and_record(buffer, spans, sizes):
        crops = decoders[0](buffer, spans, sizes)
        decoded_files.extend(get_files(buffer, spans))
        return crops

    sizes = [(64, 64), (65, 1_000), (1_001, 67), (640, 427), (333, 500), (4_000, 3_000)]
    valid_files = [*BASELINE_JPEGS.values()]
    valid_files += (
        make_jpeg(size, image_index=index, quality=85) for index, size in enumerate(sizes)
    )
    loader = create_process_loader(embedder, [decode_and_record], GPU)

    def compute_errors(name, files):
        row_range = create_row_range(tmp_path, pa.table({"image": files}), name)
        expected_metadata, expected_crops = load_crops(create_thread_loader(embedder), row_range)
        metadata, crops = load_crops(loader, row_range)
        assert metadata == expected_metadata
        return np.abs(crops.astype(np.int16) - expected_crops).mean((1, 2, 3))

    errors = compute_errors("a.parquet", [*valid_files, *NON_BASELINE_JPEGS.values()])
    assert errors.max() < MAX_MEAN_ERROR
    assert decoded_files == valid_files
    errors = compute_errors("b.parquet", [*generate_mutated_jpegs(600)])
    assert np.mean(errors > 1) < 0.02, "decoders may differ on out-of-range coefficients"


def test_failed_graph_capture_keeps_the_path_and_its_outputs(monkeypatch, caplog):
    def capture_with_synchronization(runner, tower, inputs, pool):
        capture(runner, lambda x: tower(x).cpu(), inputs, pool)

    capture, expected = (
        cuda_encoder.CudaGraphRunner.__init__,
        Embedder(PINNED_MODELS["ViT-B-32"], GPU, 2),
    )
    monkeypatch.setattr(cuda_encoder.CudaGraphRunner, "__init__", capture_with_synchronization)
    embedder = Embedder(PINNED_MODELS["ViT-B-32"], GPU, 2)
    assert embedder.description == expected.description
    assert ["without CUDA graphs" in warning for warning in get_warnings(caplog)] == [True]
    pixels = torch.randint(256, (300, *embedder.cropper.shape), dtype=torch.uint8)
    assert torch.equal(
        embedder.encoder.encode_images(pixels)(), expected.encoder.encode_images(pixels)()
    )


def test_vit_l_14_scans_in_15_gb_without_jpeg_engines_or_fused_kernels(
    tmp_path, shared_data, monkeypatch, caplog
):
    """As on a T4 or an A10G."""
    monkeypatch.setattr(execution_paths, "FUSED_CAPABILITY", None)
    monkeypatch.setattr(model_worker, "create_gpu_decoders", lambda *_: [])
    load_paper_reference().save(Location.parse(tmp_path / "reference"))
    images, copy_count = pq.read_table(shared_data / "coco-full").sort_by("id"), 50
    row_range = create_row_range(tmp_path, pa.concat_tables([images] * copy_count))
    stage = create_score_stage(tmp_path / "scores", tmp_path / "reference")
    with limit_memory(14 << 30):
        worker = model_worker.ModelWorker(PINNED_MODELS["ViT-L-14"], GPU, 4)
        worker.run_row_task((row_range,), stage)
    assert (worker.embedder.description, get_warnings(caplog)) == ("float16, compiled", [])
    expected = pq.read_table(shared_data / "wclip-paper/coco-full-expected.parquet").sort_by("id")
    np.testing.assert_allclose(
        read_score_files(tmp_path)["image_norm"].to_numpy(),
        np.tile(expected["image_norm"].to_numpy(), copy_count),
        rtol=0.01,
    )


def test_float16_scores_match_cpu_float32(tmp_path, capfd, caplog, monkeypatch):
    write_documented_example(tmp_path)
    monkeypatch.chdir(tmp_path)
    files = [*map(read_sample_image, SAMPLE_CAPTIONS), b"not an image"]
    rows = {
        "image": [files[row % len(files)] for row in range(290)],
        "caption": [" ".join((WORDS * 9)[row % 7 : 8 + row % 90]) for row in range(290)],
    }
    data = write_shard(tmp_path / "data.parquet", pa.table(rows))
    for device, precision in (("cuda", "auto"), ("cpu", "float32")):
        options = {"device": device, "precision": precision, "workers": 1, "duplicates": False}
        scanner.scan(data, tmp_path / device, scorers=EXAMPLE_NAME, **options)
    assert "(float16, " in capfd.readouterr().err
    assert get_warnings(caplog, WORKER_WARNING_LOGGER) == [], "no fallback"
    on_gpu, on_cpu = read_score_files(tmp_path / "cuda"), read_score_files(tmp_path / "cpu")
    assert on_gpu["status"] == on_cpu["status"]
    for column in ("white_fraction", "caption_match"):  # of the custom scorer
        np.testing.assert_allclose(on_gpu[column].to_numpy(), on_cpu[column].to_numpy(), atol=0.01)
    for column in ("image_norm", "caption_norm"):
        result = compute_agreement(
            *(table[column].drop_null().to_numpy() for table in (on_gpu, on_cpu))
        )
        assert result.max_error <= 0.01
        assert result.median_error <= 0.003
    np.testing.assert_allclose(
        on_gpu["ood_score"].to_numpy(), on_cpu["ood_score"].to_numpy(), atol=0.3
    )


@pytest.mark.parametrize("latent", ["pixels", "stable-diffusion"])
def test_latent_and_classes_fitted_on_gpu_score_as_on_cpu(tmp_path, tiny_model, latent):
    (tmp_path / "classes.txt").write_text("cat\ndog")
    options = {"classes": tmp_path / "classes.txt", "latent": latent, "epochs": 2, "workers": 1}
    if latent == "stable-diffusion":
        options["sd_model"] = save_tiny_pipeline(tmp_path / "pipeline")
    data = write_shard(tmp_path / "fit.parquet", range(300))
    scanner.fit(data, tmp_path / "ref", model=tiny_model, device="cuda", **options)

    reference, results = Reference.load(Location.parse(tmp_path / "ref")), []
    shard = discover_dataset(data, tmp_path / "ref").shards[0]
    for device in map(torch.device, ("cuda", "cpu")):
        evaluator = ReferenceEvaluator(reference, device, 2)
        embedder = Embedder(reference.model, device, 2)
        row_range = RowRange(shard=shard, key="", rows=range(20))
        loader = create_thread_loader(embedder)
        features = extract_table(
            embedder, loader, row_range, input_spec=evaluator.load_denoiser(embedder)
        )
        for field in SCORER_COLUMNS:
            features = features.append_column(field, pa.nulls(len(features), field.type))
        scored = evaluator.score_batch(
            RawFeatures.from_table(features, device), with_signatures=False
        )
        errors = evaluator.reconstruct_batch(features, None)["sd_recon_error"]
        results.append(np.array([errors, scored["recon_error"], scored["mcm"]]))
    np.testing.assert_allclose(*results, rtol=0.05)


def test_reference_fitted_on_cpu_keeps_its_false_alarm_rate(tmp_path, shared_data):
    table = pq.read_table(shared_data / "coco")
    fit_data = write_shard(tmp_path / "a.parquet", table[:1_400])
    held_out = write_shard(tmp_path / "b.parquet", table[1_400:])
    options = {"model": "ViT-B-32", "workers": 1}
    scanner.fit(fit_data, tmp_path / "ref", device="cpu", **options)
    flagged = {}
    for device in ("cuda", "cpu"):
        run = tmp_path / device
        scanner.scan(
            held_out, run, reference=tmp_path / "ref", device=device, duplicates=False, **options
        )
        flagged[device] = {key for key, reasons in read_reasons(run).items() if reasons}
    assert 5 <= len(flagged["cuda"]) <= 35
    assert len(flagged["cuda"] ^ flagged["cpu"]) <= 4


@pytest.mark.parametrize("precision", ["auto", "int8", "fp8"])
def test_out_of_memory_reduces_the_batch_size(caplog, precision):
    spec = PINNED_MODELS["ViT-B-32"].with_precision(precision)
    embedder = Embedder(spec, torch.device("cuda"), 2)
    pixels = torch.randint(256, (256, *embedder.cropper.shape), dtype=torch.uint8)
    expected = embedder.encoder.encode_images(pixels)()
    with exhaust_memory():
        actual = embedder.encoder.encode_images(pixels)()
    assert get_warnings(caplog) == [OUT_OF_MEMORY_WARNING]
    assert (actual - expected).norm() / expected.norm() < (0.005 if precision == "auto" else 0.05)


def test_duplicate_search_runs_on_gpu(tmp_path):
    assert pytest.importorskip("faiss").get_num_gpus()
    from benchmarks import scale

    figures = scale.measure_nights(tmp_path, 20_000, "cuda", 1)
    assert figures["pair_recall"] >= 0.98
    assert figures["wrongly_grouped_rows"] == 0


def test_vit_l_14_matches_the_papers_norms(tmp_path, shared_data, caplog):
    for result in fidelity.measure_fidelity(tmp_path, "cuda").values():
        assert result.rank_correlation >= 0.999
        assert result.median_error <= 0.003
        assert result.max_error <= 0.01
    assert get_warnings(caplog, WORKER_WARNING_LOGGER) == [], "no fallback"
