"""The rows that benchmarks.wclip_paper needs, and their embeddings, from real scans."""

import io
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import scanner
from benchmarks.baselines import DATA_DIRECTORY, load_paper_reference
from scanner.execution.executor import Device
from scanner.geometry import Space
from scanner.models.weights import DEFAULT_CPU_MODEL
from scanner.schema import Floats, from_vector_column
from scanner.storage.location import Location

MODEL = "ViT-L-14"
TEXT_ROW_COUNT, EDITED_ROW_COUNT, IMAGE_ROW_COUNT = 1_000, 200, 64
NOISE_LEVELS = (0.08, 0.18, 0.38)  # standard deviations, as fractions of the pixel range
SUBJECT = re.compile(r"^A (man|woman) ")
NAMES = {"man": ("Oliver", "Mateo", "Dmitri", "Kenji"), "woman": ("Amelia", "Sofia", "Priya")}
# Each ending has three words, so that only what they say differs.
PLACES = ("in Buenos Aires", "in New Delhi", "at Lake Tahoe", "near Cape Town")
FILLERS = ("in this picture", "in the photo", "in this image", "as shown here")


def load_text_sets() -> dict[str, list[str]]:
    """`coco` has a caption of each of the 5,000 images. `other` has second captions of some."""
    rows = pq.read_table(DATA_DIRECTORY / "texts.parquet").to_pylist()
    captions_by_image: dict[str, list[str]] = {}
    for row in rows:
        if row["kind"] == "coco":
            captions_by_image.setdefault(row["image_id"], []).append(row["text"].strip())
    random = Random(0)
    second_captions = random.sample(
        [captions[1] for captions in captions_by_image.values()], len(captions_by_image)
    )
    unedited = [text.rstrip(" .") for text in second_captions if SUBJECT.match(text)][
        :EDITED_ROW_COUNT
    ]
    return {
        "coco": [captions[0] for captions in captions_by_image.values()],
        "other": second_captions[:TEXT_ROW_COUNT],
        "no nouns": [*map(remove_nouns, second_captions[:TEXT_ROW_COUNT])],
        "prose": [row["text"] for row in rows if row["kind"] == "prose"],
        "flickr": pq.read_table(DATA_DIRECTORY / "flickr", columns=["caption"])[
            "caption"
        ].to_pylist(),
        "plain": [f"{text}." for text in unedited],
        "named": [
            SUBJECT.sub(lambda m: f"{random.choice(NAMES[m[1]])} ", t) + "." for t in unedited
        ],
        "placed": [f"{text} {random.choice(PLACES)}." for text in unedited],
        "padded": [f"{text} {random.choice(FILLERS)}." for text in unedited],
    }


def remove_nouns(text: str) -> str:
    from textblob.en import tag  # its lexicon is in the package, so it downloads nothing

    kept = " ".join(word for word, kind in tag(text) if not kind.startswith("NN"))
    return re.sub(r" (?=[.,])", "", kept) or "."


def load_image_sets() -> dict[str, list[bytes]]:
    sets = {}
    for name in ("imagenet-test", "renditions", "generated"):
        images = pq.read_table(DATA_DIRECTORY / name, columns=["image"])["image"].to_pylist()
        sets[name] = Random(0).sample(images, IMAGE_ROW_COUNT)
    random = np.random.default_rng(0)
    for level in NOISE_LEVELS:
        sets[f"noise {level}"] = [
            add_noise(image, level, random) for image in sets["imagenet-test"]
        ]
    return sets


def add_noise(image: bytes, level: float, random: np.random.Generator) -> bytes:
    pixels = np.asarray(Image.open(io.BytesIO(image)).convert("RGB"))
    pixels = random.normal(pixels, 255 * level).clip(0, 255).round().astype(np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


class EmbeddingCache:
    """Computes embeddings by scans into `work_directory`, which a later call resumes."""

    def __init__(self, work_directory: Path, device: Device) -> None:
        self._work_directory = work_directory
        self._scan: Callable[..., object] = partial(scanner.scan, device=device, duplicates=False)

    def embed_images(self) -> dict[str, Floats]:
        """Return raw embeddings by set. Scanning with the authors' whitening avoids a fit."""
        load_paper_reference().save(Location.parse(reference := self._work_directory / "authors"))
        sources = {name: DATA_DIRECTORY / name for name in ("coco", "flickr")}
        sources["images"] = self._write_shards("images", "image", load_image_sets())
        sets: dict[str, Floats] = {}
        for name, data in sources.items():
            self._scan(
                data, self._get_run_directory(name), reference=reference, caption_column="none"
            )
            sets |= self._read_embeddings(name, "image")
        return sets

    def embed_captions(self, sets: dict[str, list[str]]) -> dict[str, Floats]:
        """The authors' text matrix has no inverse, so these go through a reference of our own."""
        fitted = self._write_shards("captions", "caption", {"coco": sets["coco"]})
        others = self._write_shards(
            "texts", "caption", {k: v for k, v in sets.items() if k != "coco"}
        )
        self._scan(
            fitted, self._get_run_directory("captions"), model=MODEL, sample_rows=len(sets["coco"])
        )
        self._scan(
            others,
            self._get_run_directory("texts"),
            reference=self._get_run_directory("captions") / "reference",
        )
        return self._read_embeddings("captions", "caption") | self._read_embeddings(
            "texts", "caption"
        )

    def embed_with_default_model(self) -> Floats:
        """Return COCO's images as a default scan on a CPU whitens them."""
        run = self._get_run_directory(DEFAULT_CPU_MODEL)
        self._scan(DATA_DIRECTORY / "coco", run, model=DEFAULT_CPU_MODEL)
        return Space.load(run).whiten(
            self._read_embeddings(DEFAULT_CPU_MODEL, "image")[DEFAULT_CPU_MODEL]
        )

    def _get_run_directory(self, name: str) -> Path:
        return self._work_directory / "runs" / name

    def _write_shards(self, name: str, column: str, sets: dict[str, list[Any]]) -> Path:
        """Write a shard for each set, unless it is there: a new file would be scanned again."""
        (directory := self._work_directory / "data" / name).mkdir(parents=True, exist_ok=True)
        for key, values in sets.items():
            table = pa.table({"image": pa.nulls(len(values), pa.binary()), column: values})
            file = Location.parse(directory / f"{key}.parquet")
            if not file.exists() or file.read_table() != table:
                file.write_table(table)
        return directory

    def _read_embeddings(self, name: str, modality: str) -> dict[str, Floats]:
        run = self._get_run_directory(name)
        rows = scanner.query(
            run, f"SELECT shard, {modality}_embedding FROM embeddings ORDER BY 1, row"
        )
        whitened, present = from_vector_column(rows.column(1))
        assert present.all(), "paired sets must stay aligned"
        raw = Space.load(run, modality).unwhiten(whitened)
        stems = np.array([Path(shard).stem for shard in rows["shard"].to_pylist()])
        stems = np.where(np.char.startswith(stems, "part-"), name, stems)
        return {str(stem): raw[stems == stem] for stem in np.unique(stems)}
