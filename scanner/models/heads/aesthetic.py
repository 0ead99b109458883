"""LAION's linear aesthetic predictors (github.com/LAION-AI/aesthetic-predictor, MIT license)."""

import hashlib
import io
import logging
import zipfile
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from scanner.errors import RefusedError, StorageError
from scanner.models.heads.head import Head, Layer
from scanner.models.heads.head_file import read_head_bytes
from scanner.models.hub import get_cache_directory
from scanner.models.weights import PINNED_MODELS, ModelSpec
from scanner.storage.location import Location

logger = logging.getLogger(__name__)

BASE_URL = (
    "https://raw.githubusercontent.com/LAION-AI/aesthetic-predictor/"
    "6d122adad522ab246644d9dc1c6d7a3810ee255f"
)


class PublishedHead(NamedTuple):
    """A file at BASE_URL."""

    file_name: str
    sha256: str


PUBLISHED_HEADS = {
    "ViT-B-32": PublishedHead(
        "sa_0_4_vit_b_32_linear.pth",
        "c7b14cead230694acc7b9447974d3cad78003c72da032e402a303b6c2429e85f",
    ),
    "ViT-B-16": PublishedHead(
        "sa_0_4_vit_b_16_linear.pth",
        "8ad3923d7ecf019df20ecd2ab5542a3075fbba0278d239c0371345f3d7fcbde0",
    ),
    "ViT-L-14": PublishedHead(
        "sa_0_4_vit_l_14_linear.pth",
        "2cd4e60f4f24ae3bcd57b847b13c1f3ba27edc28cc1a7f9ce74ee9f421243cba",
    ),
}


def parse_published_head(content: bytes) -> Head | None:
    """Return the head if `content` is a published file, whose known layout needs no torch."""
    if hashlib.sha256(content).hexdigest() not in {
        head.sha256 for head in PUBLISHED_HEADS.values()
    }:
        return None
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        weight, bias = (
            np.frombuffer(archive.read(f"archive/data/{index}"), "<f4") for index in (0, 1)
        )
    return Head((Layer.create(weight, bias),))


def read_aesthetic_file(model: ModelSpec, file: Location) -> bytes:
    """Return the content of `--aesthetic FILE`.

    Raises:
        RefusedError: It cannot be read, or is the published head of another model. Those of the
            two ViT-B models have the same shape.
    """
    content = read_head_bytes(file, "--aesthetic")
    checksum = hashlib.sha256(content).hexdigest()
    for name, head in PUBLISHED_HEADS.items():
        if head.sha256 == checksum and PINNED_MODELS[name].source != model.source:
            raise RefusedError(
                f"--aesthetic {file} is the predictor for {name}, and the run's model is "
                f"{model.name}."
            )
    return content


def download_aesthetic_file(model: ModelSpec) -> bytes:
    """Return the published head for `model`, from the cache if it has an intact copy.

    Raises:
        RefusedError: No head is published for `model`, or the download failed or is altered.
    """
    heads_by_source = {PINNED_MODELS[name].source: head for name, head in PUBLISHED_HEADS.items()}
    if (head := heads_by_source.get(model.source)) is None:
        raise RefusedError(
            f"--aesthetic is published for {', '.join(PUBLISHED_HEADS)}, and the run's model is "
            f"{model.name}. To use a predictor that was trained on it, pass --aesthetic FILE."
        )
    cache_file, source = get_cache_directory() / head.file_name, Location(BASE_URL) / head.file_name
    with suppress(StorageError):
        if hashlib.sha256(content := cache_file.read_bytes()).hexdigest() == head.sha256:
            return content
    logger.info("Downloading %s.", source)
    hint = "Download it on another machine, and pass --aesthetic FILE."
    try:
        content = source.read_bytes()
    except StorageError as error:
        raise RefusedError(f"Cannot download {source}. {hint} ({error})") from None
    if (checksum := hashlib.sha256(content).hexdigest()) != head.sha256:
        raise RefusedError(f"{source} has the SHA-256 {checksum} instead of {head.sha256}. {hint}")
    with suppress(StorageError):  # a read-only cache directory only costs another download
        cache_file.write_bytes(content)
    return content
