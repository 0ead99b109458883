"""Runs the commands of docs/guide.md on a small web-like set, with the tiny model."""

import csv
import re
import shlex
from string import Template

import numpy as np
import pyarrow as pa
import pytest
import safetensors.numpy
import webdataset

import scanner
from tests.analysis.support import read_gallery_contents, run_cli_in_process
from tests.support import REPOSITORY_ROOT, encode_image, make_image, write_shard

pytestmark = pytest.mark.slow

SUBJECTS = ["dog", "woman", "child", "horse", "man with a hat", "group of people"]
ACTIONS = ["is standing in", "is walking through", "is sleeping near", "was seen outside"]
LOCATIONS = ["the garden", "a busy street", "the old church", "an empty field", "the kitchen"]


def make_web_row(seed):
    rng = np.random.default_rng(seed)
    size = {0: (150, 240), 1: (900, 210)}.get(seed % 10, (240, 220))
    caption = "A " + " ".join(rng.choice(words) for words in (SUBJECTS, ACTIONS, LOCATIONS))
    caption = {2: "Ein Hund läuft über die große Straße", 3: "nice weather"}.get(seed % 10, caption)
    image = encode_image(make_image(seed).resize(size))
    return {
        "id": f"id{seed}",
        "image": image[: 300 if seed % 50 == 4 else None],
        "caption": caption,
    }


def iterate_commands(markdown):
    """Yield the arguments of each command, with its shell variables expanded."""
    variables = {}
    for block in re.findall(r"```sh\n(.*?)```", markdown, re.DOTALL):
        for line in re.findall(r'(?:"[^"]*"|[^"\n])+', block):
            program, *arguments = shlex.split(line)
            if program == "shardscan":
                yield [Template(argument).substitute(variables) for argument in arguments]
            else:
                variables.update([program.split("=", 1)])


def select_expected_ids(rows):
    min_clip_score = np.quantile([row["clip_score"] for row in rows if row["clip_score"]], 0.7)
    return {
        row["id"]
        for row in rows
        if not row["flagged"]
        and row["language"] == "en"
        and len(row["caption"].split()) > 2
        and (row["width"], row["height"]) == (240, 220)
        and row["clip_score"] >= min_clip_score
        and row["aesthetic_score"] >= 5
        and row["advert"] < 0.26
        and row["nearest_similarity"] < 0.95
    }


def test_guide_exports_the_rows_that_pass_every_filter(tmp_path, monkeypatch, tiny_model):
    monkeypatch.chdir(tmp_path)
    write_shard(tmp_path / "web/a.parquet", pa.Table.from_pylist([*map(make_web_row, range(320))]))
    head = {"weight": np.linspace(-1, 1, 16)[None], "bias": np.array([5.5])}
    safetensors.numpy.save_file(head, "aesthetic.safetensors")
    commands = [*iterate_commands((REPOSITORY_ROOT / "docs/guide.md").read_text())]
    for arguments in commands:
        if arguments[0] == "scan":
            arguments += ["--model", tiny_model]
        elif arguments[0] == "score":  # no predictor is published for the tiny model
            arguments.insert(arguments.index("--aesthetic") + 1, "aesthetic.safetensors")
        elif arguments[0] == "review":
            rows = read_gallery_contents(tmp_path / "review.html")["rows"]
            kept_ids = {row["id"] for row in rows if row["values"]["status"] == "ok"}
            with (tmp_path / "review.csv").open("w") as file:
                lines = [(row["id"], "keep" if row["id"] in kept_ids else "drop") for row in rows]
                csv.writer(file).writerows([("id", "decision"), *lines])
        assert run_cli_in_process(*arguments) == 0

    rows = scanner.query("run", "FROM audit").to_pylist()
    assert kept_ids
    assert {row["flagged"] for row in rows if row["id"] in kept_ids} == {False}
    expected_ids = select_expected_ids(rows)
    assert len(expected_ids) >= 3
    assert {
        row["id"] for row in read_gallery_contents(tmp_path / "sample.html")["rows"]
    } == expected_ids
    samples = webdataset.WebDataset("tars/00000.tar").decode("pil")
    assert {sample["json"]["id"] for sample in samples} == expected_ids
