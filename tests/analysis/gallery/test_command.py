"""The gallery's selection and explanations, and its page in a browser."""

import csv
import shutil

import pyarrow as pa
import pytest

import scanner
from scanner import RefusedError
from tests.analysis.support import SIGNED_URL, read_gallery_contents, run_cli_in_process
from tests.support import encode_image, make_image, make_rows, query_rows, write_shard

MARKUP = '=A1,"</script><img src="http://127.0.0.1:9/x"><script>document.title="ran"</script>'


@pytest.fixture(scope="module")
def run(tmp_path_factory, reference):
    directory = tmp_path_factory.mktemp("gallery")
    rows = [
        row | {"__proto__": float("nan"), "tags": ["a"]}
        for row in make_rows(range(5000, 5030)).to_pylist()
    ]
    rows[0] |= {"id": MARKUP, "caption": f"{MARKUP} \u202e"}
    rows[1] |= {"image": b"<html>", "caption": SIGNED_URL}
    rows[2]["image"] = encode_image(make_image(1).resize((300, 30)))
    rows[4] = rows[3] | {"id": "copy"}
    write_shard(directory / "data/-a.parquet", pa.Table.from_pylist(rows))
    options = {"reference": reference, "keep": ["__proto__", "tags"], "false_alarm_rate": 0.3}
    scanner.scan(directory / "data", directory / "run", **options)
    return directory / "run"


def read_rows(run, path, **options):
    scanner.gallery(run, path, **options)
    return read_gallery_contents(path)["rows"]


def test_each_reason_has_its_value_and_threshold(run, tmp_path):
    rows = {row["row"]: row for row in read_rows(run, tmp_path / "page.html")}
    evidence = {
        (index, entry["name"]): entry["evidence"]
        for index, row in rows.items()
        for entry in row["reasons"]
    }
    assert [*evidence] == query_rows(
        run, "SELECT row, unnest(reasons) FROM (FROM audit ORDER BY row)"
    )
    assert evidence[2, "image_odd_aspect"] == "aspect ratio 10 > 3"
    assert evidence[4, "duplicate_exact"] == "similarity 1 ≥ 0.8"
    assert "id5003" in rows[4]["keptRow"]["label"]
    assert None not in (rows[4]["image"], rows[4]["keptRow"]["image"])
    sql = "SELECT row, unnest(findings, recursive := true) FROM scores"
    findings = query_rows(run, f"FROM ({sql}) WHERE p_value > 0 AND p_value <= 0.3")
    assert findings
    for index, reason, p_value, _ in findings:
        assert f"p-value {p_value:.2g} ≤ 0.3" in evidence[index, reason]
    assert "0123secret" not in (tmp_path / "page.html").read_text()


def test_limit_takes_a_sample_or_the_first_rows(run, tmp_path, capsys):
    path = tmp_path / "page.html"
    run_cli_in_process("gallery", run, "--out", path, "--where", "row > 4 -- all", "--limit", 5)
    assert "a random 5 of 25 matching rows" in capsys.readouterr().out
    assert [row["row"] for row in read_gallery_contents(path)["rows"]] != [*range(5, 10)]
    rows = read_rows(run, path, where="true", order_by="clip_score DESC", limit=3)
    assert [(row["id"],) for row in rows] == query_rows(
        run, "SELECT id FROM scores ORDER BY clip_score DESC LIMIT 3"
    )
    assert read_rows(run, path, where="false") == []


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("page.parquet", {}, "must name an .html file"),
        ("page.html", {"limit": 2001}, "--limit must be from 1 to 2,000"),
        ("page.html", {"where": " ;"}, "--where is empty"),
        ("page.html", {"where": "absent"}, "Cannot select the rows where absent"),
        ("page.html", {"order_by": "absent"}, "ordered by absent"),
    ],
)
def test_invalid_request_writes_nothing(run, tmp_path, name, options, message):
    with pytest.raises(RefusedError, match=message):
        scanner.gallery(run, tmp_path / name, **options)
    assert not [*tmp_path.iterdir()]


@pytest.mark.slow
def test_page_sorts_filters_marks_and_saves_a_csv_for_review(browser, run, tmp_path):
    def save_csv():
        with page.expect_download() as download:
            page.keyboard.press("s")
        download.value.save_as(path := tmp_path / download.value.suggested_filename)
        return path

    def list_shown_rows():
        return page.locator("#cards .card").evaluate_all(
            "cards => cards.map(card => +card.dataset.index)"
        )

    run = shutil.copytree(run, tmp_path / "run")
    scanner.gallery(run, page_path := tmp_path / "marks.html", where="true")
    page, messages, urls = browser.new_page(), [], []
    page.on("console", lambda message: messages.append(message.text))
    page.on("pageerror", messages.append)
    page.on("request", lambda request: urls.append(request.url))
    page.on("dialog", lambda dialog: dialog.accept())
    page.goto(page_path.as_uri())
    assert page.title() == "Gallery: true"
    assert page.locator(".caption").first.text_content() == f"{MARKUP} \\u202e"
    assert "No image: not_an_image" in page.inner_text("#cards")

    for key in ("d", "ArrowRight", "K", "d", "ArrowLeft", "u"):
        page.keyboard.press(key)
    page.locator("#cards .card").nth(4).locator("img").first.click()
    assert page.locator("#viewer img").count() == 2
    assert page.locator("#viewer img").first.bounding_box()["height"] > 300
    page.keyboard.press("d")
    page.keyboard.press("Escape")
    page.reload()
    assert page.inner_text("#status") == "30 shown · 1 keep · 2 drop"

    page.select_option("#sort", "width")
    page.check("#descending")
    page.fill("#minimum", "50")
    sql = "SELECT row FROM scores WHERE width >= 50 ORDER BY width DESC, row"
    assert list_shown_rows() == [row for (row,) in query_rows(run, sql)]
    page.select_option("#sort", "")
    page.select_option("#reason", "duplicate_exact")
    assert list_shown_rows() == [4]
    page.select_option("#reason", "")
    page.locator("#search").press_sequentially("ID5029")
    assert list_shown_rows() == [29]
    page.click("#keep-rest")

    with (csv_path := save_csv()).open(encoding="utf-8-sig", newline="") as file:
        lines = [*csv.DictReader(file)]
    assert (csv_path.name, lines[0]["shard"], lines[0]["id"]) == (
        "marks.csv",
        "'-a.parquet",
        f"'{MARKUP}",
    )
    scanner.review(run, csv_path)
    sql = "SELECT row, decision FROM reviews ORDER BY row"
    assert query_rows(run, sql) == [(0, "drop"), (2, "keep"), (4, "drop"), (29, "keep")]

    scanner.gallery(run, page_path, where="true")
    page.reload()
    page.keyboard.press("u")
    scanner.review(run, save_csv())
    assert query_rows(run, sql) == [(2, "keep"), (4, "drop"), (29, "keep")]
    assert messages == []
    assert {url for url in urls if not url.startswith(("data:", "blob:"))} == {page_path.as_uri()}
