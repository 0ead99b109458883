"""`shardscan report`: the JSON contents, the HTML page and its thumbnails."""

import base64
import html
import io
import json
import re
import shutil
import time

import jsonschema
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import scanner
from benchmarks.synthetic_run import write_run
from scanner.analysis.report.command import report
from scanner.analysis.thumbnails import ImageKey, fetch_thumbnails
from scanner.checks.reasons import CUSTOM_REASON_DESCRIPTION, REASON_CATALOG
from scanner.checks.reference.store import Reference
from scanner.runs.loading import open_run
from scanner.schema import RECONSTRUCTIONS, SCORES
from tests.analysis.support import (
    SIGNED_URL,
    assert_sql_reproduces_report,
    run_cli_in_process,
    run_cli_tracing_imports,
)
from tests.edited_runs import update_run_state
from tests.support import (
    REPOSITORY_ROOT,
    encode_image,
    make_image,
    make_rows,
    query_rows,
    write_shard,
)

MARKUP = '"><script>document.title="ran"</script><img src="http://127.0.0.1:9/x"> \u202eevil\x07'
DISPLAYED_MARKUP = MARKUP.replace("\u202e", "\\u202e").replace("\x07", "\\x07")
MARKUP_SHARD_NAME = "<b>a&'\u202e" + "W" * 150 + ".parquet"
# These --keep columns collide with aliases in the report's SQL.
KEPT_COLUMNS = [
    *("reason", "p_value", "named", "rows", "side", "judged", "kept", "candidates", "finding"),
    *("row_count", "band_count", "tested_count", "min_flagging_rate"),
]
CHANGED_INPUT_MESSAGE = "the input data has changed since the scan"


@pytest.fixture(scope="module")
def scanned_run(tmp_path_factory, reference):
    """A reported scan with markup in its text, duplicates, an unusable row and a corrupt shard."""
    directory = tmp_path_factory.mktemp("scanned")
    rows = make_rows(range(1000, 1080)).to_pylist()
    rows[0] |= {"id": MARKUP, "image": b"<html>"}
    rows[1]["caption"] = SIGNED_URL
    for row in rows[2:9]:
        row |= {"id": MARKUP, "caption": MARKUP + "W" * 5000}
    rows[41] = rows[42] = rows[40]
    kept_values = {column: {"p_value": 1} for column in KEPT_COLUMNS}
    table = pa.Table.from_pylist([row | kept_values for row in rows])
    write_shard(directory / "data" / MARKUP_SHARD_NAME, table[:40])
    write_shard(directory / "data/b.parquet", table[40:])
    (directory / "data/truncated.parquet").write_bytes(b"PAR1 and no footer")
    run_directory = directory / "run"
    scanner.scan(
        directory / "data", run_directory, reference=reference, keep=KEPT_COLUMNS, embeddings=False
    )
    report(run_directory, false_alarm_rate=0.2)
    return run_directory


@pytest.fixture
def copied_run(scanned_run, tmp_path):
    """A copy of `scanned_run` that reads a copy of its data, in the sibling directory `data`."""
    shutil.copytree(scanned_run.parent, tmp_path, dirs_exist_ok=True)
    return update_run_state(tmp_path / "run", data=[str(tmp_path / "data")])


@pytest.fixture(scope="module")
def worst_case_run(tmp_path_factory):
    """A reported run with every reason and 20 custom ones, long texts and incompressible images."""
    run_directory = tmp_path_factory.mktemp("worst-case")
    write_run(run_directory, 1, 1)
    reasons = [*REASON_CATALOG, *(f"image_custom_{index}" for index in range(20))]
    findings = [
        [{"reason": reason, "p_value": (row + 1) / 500, "named": True} for reason in reasons]
        for row in range(15)
    ]
    replace_scores(
        run_directory, findings=findings, caption=["'" * 2**20] * 15, id=["'" * 10**5] * 15
    )
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (288, 288, 3), np.uint8))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(
            "scanner.analysis.report.command.fetch_thumbnails",
            lambda run, image_keys, max_size: dict.fromkeys(image_keys, noise),
        )
        report(run_directory)
    return run_directory


def replace_scores(run_directory, **columns):
    """Replace the rows of a one-shard synthetic run. Other columns repeat its first row."""
    (part_path,) = (run_directory / "scores").iterdir()
    template_row = pq.read_table(part_path).to_pylist()[0]
    rows = [
        template_row | dict(zip(columns, values, strict=True), row=index)
        for index, values in enumerate(zip(*columns.values(), strict=True))
    ]
    pq.write_table(pa.Table.from_pylist(rows, SCORES), part_path)


def read_report_json(run_directory):
    """Read `report.json`, and validate it against the published schema."""
    contents = json.loads((run_directory / "report.json").read_text())
    jsonschema.validate(contents, json.loads((REPOSITORY_ROOT / "schemas/report.json").read_text()))
    return contents


def read_report_html(run_directory):
    return (run_directory / "report.html").read_text()


def extract_images(page):
    return list(map(base64.b64decode, re.findall(r'src="data:image/jpeg;base64,([^"]*)"', page)))


def extract_highlighted_rows(page):
    """Return the reason or the shard name of each highlighted table row."""
    return re.findall(r'<tr class="highlighted">\s*<td>(?:<[^>]+>)+([^<]+)', page)


def test_cli_prints_failed_verdict_and_exits_1_without_torch_or_ray(copied_run):
    policy_path = copied_run.parent / "policy.yaml"
    policy_path.write_text("shard:\n  unreadable_rows: 0\n")
    stdout, imported_modules = run_cli_tracing_imports(
        "report", copied_run, "--policy", policy_path, "--quiet", expected_exit_code=1
    )
    assert stdout.startswith("Failed: ")
    assert "unreadable_shards: truncated.parquet" in stdout
    assert "\u202e" not in stdout
    assert "\\u202e" in stdout
    assert imported_modules & {"duckdb", "torch", "ray", "matplotlib"} == {"duckdb"}
    assert read_report_json(copied_run)["passed"] is False


def test_clean_data_passes_default_policy_and_fails_strict_policy(tmp_path, capsys):
    run_directory, policy_path = tmp_path / "run", tmp_path / "policy.yaml"
    write_run(run_directory, 3, 500)
    assert run_cli_in_process("report", run_directory) == 0
    assert read_report_json(run_directory)["passed"]
    assert extract_highlighted_rows(read_report_html(run_directory)) == []

    policy_path.write_text("shard:\n  flagged: 0.1%\n")
    assert run_cli_in_process("report", run_directory, "--policy", policy_path) == 1
    assert "are flagged in 00002.parquet, and the limit is 0.1%." in capsys.readouterr().out
    assert read_report_json(run_directory)["policy"] == str(policy_path)
    assert "00002.parquet" in extract_highlighted_rows(read_report_html(run_directory))


@pytest.mark.parametrize("policy_text", ["min_row: 1", "set:\n  reasons:\n    image_blured: 1%"])
def test_invalid_policy_writes_no_report(tmp_path, policy_text):
    write_run(tmp_path, 1, 5)
    (tmp_path / "policy.yaml").write_text(policy_text)
    with pytest.raises(scanner.RefusedError, match="Did you mean"):
        report(tmp_path, policy=tmp_path / "policy.yaml")
    assert list(tmp_path.glob("report.*")) == []


def test_displayed_sql_reproduces_report_contents(scanned_run):
    contents = read_report_json(scanned_run)
    displayed_queries = re.findall(
        r'<pre data-section="(\w+)">(.*?)</pre>', read_report_html(scanned_run), re.DOTALL
    )
    sql_by_section = {section: html.unescape(sql) for section, sql in displayed_queries}
    assert sql_by_section.keys() == contents["sql"].keys()
    assert contents["unreadable_shards"]
    assert_sql_reproduces_report(scanned_run, contents, sql_by_section)


@pytest.mark.parametrize("rate", [0, 0.05, 0.2])
def test_flagged_count_at_each_rate_matches_audit(scanned_run, rate):
    entries = read_report_json(scanned_run)["rates"]
    flagged_counts = {entry["false_alarm_rate"]: entry["flagged"] for entry in entries}
    flagged_rows = scanner.query(scanned_run, "FROM audit WHERE flagged", false_alarm_rate=rate)
    assert flagged_counts[rate] == len(flagged_rows)


def test_examples_are_worst_rows_and_rows_closest_to_threshold(worst_case_run):
    examples = read_report_json(worst_case_run)["examples"]
    assert [
        (example["side"], example["row"])
        for example in examples
        if example["reason"] == "image_noisy"
    ] == [
        *(("worst", row) for row in range(6)),
        *(("just flagged", row) for row in (7, 8, 9)),  # Row 9 has a p-value of exactly 0.02.
        *(("just passed", row) for row in (10, 11, 12)),
    ]


@pytest.mark.slow
def test_false_alarm_estimates_are_unaffected_by_real_defects(tmp_path):
    write_run(tmp_path / "clean", 2, 10_000)
    write_run(tmp_path / "blurred", 2, 10_000, blurred_fractions={1: 0.5})
    report(tmp_path / "clean")
    report(tmp_path / "blurred")
    clean_report = read_report_json(tmp_path / "clean")
    blurred_report = read_report_json(tmp_path / "blurred")
    false_alarm_counts = {entry["reason"]: entry["rows"] for entry in clean_report["reasons"]}
    for contents in (clean_report, blurred_report):
        estimates = {entry["reason"]: entry["expected"] for entry in contents["reasons"]}
        assert estimates == pytest.approx(false_alarm_counts, rel=0.3)
    highlighted_rows = extract_highlighted_rows(read_report_html(tmp_path / "blurred"))
    assert "image_blurred" in highlighted_rows
    assert "pair_mismatch" not in highlighted_rows
    assert blurred_report["worst_shards"][0]["shard"] == "00001.parquet"
    assert blurred_report["worst_shards"][0]["commonest_reason"] == "image_blurred"


def test_reference_histogram_matches_rows_drawn_from_reference(tmp_path):
    params = Reference.load(write_run(tmp_path, 1, 1).reference_directory).check_params
    p_values = np.linspace(0, 1, 2002)[1:-1]
    ood_scores = np.interp(-np.log(p_values), -params["p_values.log_p"], params["p_values.knots"])
    replace_scores(tmp_path, ood_p_value=p_values, ood_score=ood_scores)
    report(tmp_path)
    distributions = [
        entry for entry in read_report_json(tmp_path)["distributions"] if entry["reference"]
    ]
    assert [entry["score"] for entry in distributions] == ["ood_p_value", "ood_score"]
    for entry in distributions:
        assert np.array(entry["rows"]) / 2000 == pytest.approx(entry["reference"], abs=0.002)


def test_reasons_outside_findings_have_examples_and_count_at_each_rate(tmp_path):
    run = write_run(tmp_path, 1, 1)
    replace_scores(tmp_path, findings=[[]] * 3, sd_recon_error=[None] * 3)
    columns = [["00000.parquet"] * 3, [0, 1, 2], [0.1, 0.2, 0.9], [0.04, 0.01, 0.4]]
    (run.reconstructions_directory / "sd.parquet").write_table(
        pa.table(columns, schema=RECONSTRUCTIONS)
    )
    update_run_state(
        tmp_path,
        latent="stable-diffusion",
        sd_files=["sd.parquet"],
        reconstructed=run.state.compute_reconstruction_key(run.state.progress.manifest_name),
        largest_error=0.5,
    )
    report(tmp_path, paper_rule=True)
    contents = read_report_json(tmp_path)
    assert [(entry["reason"], entry["side"], entry["row"]) for entry in contents["examples"]] == [
        ("image_above_largest_error", "worst", 2),
        ("image_poorly_reconstructed", "worst", 1),
        ("image_poorly_reconstructed", "just passed", 0),
    ]
    assert [entry["flagged"] for entry in contents["rates"]] == [1, 1, 1, 2, 2, 3, 3]
    assert len(scanner.query(tmp_path, contents["sql"]["reasons"])) == 2


@pytest.mark.parametrize("rate", [0, 0.5])
@pytest.mark.parametrize(
    ("null_columns", "plotted_score"),
    [
        (["caption", "caption_norm"], "image_norm"),
        (["image_digest", "width", "height", "image_norm", "recon_error"], "caption_norm"),
        (["ood_score", "ood_p_value"], "mcm"),
    ],
)
def test_null_columns_are_omitted(tmp_path, null_columns, plotted_score, rate):
    write_run(tmp_path, 1, 1)
    finding = {"reason": "image_strange", "p_value": 0, "named": False}
    null_values = {column: [None] for column in null_columns}
    replace_scores(tmp_path, findings=[[finding]], mcm=[0.001], **null_values)
    report(tmp_path, false_alarm_rate=rate)
    plotted_scores = {entry["score"] for entry in read_report_json(tmp_path)["distributions"]}
    assert plotted_score in plotted_scores
    assert plotted_scores.isdisjoint(null_columns)
    assert str(None) not in read_report_html(tmp_path)


def test_run_without_rows_or_reference_fails_as_unfinished(tmp_path):
    shutil.rmtree(write_run(tmp_path, 1, 1).reference_directory.url)
    update_run_state(tmp_path, manifest=None, statuses=None, reference=None)
    verdict = report(tmp_path).verdict
    assert [failure.rule for failure in verdict.failures] == ["allow_unfinished", "min_rows"]
    assert read_report_json(tmp_path)["duplicates"] is None
    assert "The scan is unfinished" in read_report_html(tmp_path)


def test_reason_descriptions_come_from_catalog(worst_case_run):
    entries = read_report_json(worst_case_run)["reasons"]
    descriptions = {entry["reason"]: entry["meaning"] for entry in entries}
    assert descriptions["image_custom_0"] == CUSTOM_REASON_DESCRIPTION
    for name, reason in REASON_CATALOG.items():
        assert descriptions[name] == reason.description != ""


def test_report_files_stay_under_10_mb(worst_case_run):
    assert len(extract_images(read_report_html(worst_case_run))) == 600
    assert (worst_case_run / "report.html").stat().st_size < 10**7
    assert (worst_case_run / "report.json").stat().st_size < 10**7


@pytest.mark.parametrize("file_name", ["report.html", "report.json"])
def test_credentials_are_redacted(scanned_run, file_name):
    text = (scanned_run / file_name).read_text()
    assert "https://example.com/a.jpg?" in text
    assert "0123secret" not in text


def test_thumbnail_requires_unchanged_image_bytes(copied_run):
    sql = "SELECT shard, row, image_digest FROM scores WHERE shard = 'b.parquet' ORDER BY row"
    image_keys = [ImageKey(*row) for row in query_rows(copied_run, sql)]
    rows = make_rows(range(1040, 1050)).to_pylist()
    rows[5]["image"] = encode_image(make_image(0))
    write_shard(copied_run.parent / "data/b.parquet", pa.Table.from_pylist(rows))
    thumbnails = fetch_thumbnails(open_run(copied_run), image_keys, 100)
    assert sorted(key.row for key in thumbnails) == [0, 3, 4, 6, 7, 8, 9]
    for key, thumbnail in thumbnails.items():
        assert thumbnail.tobytes() == Image.open(io.BytesIO(rows[key.row]["image"])).tobytes()


def test_modified_or_deleted_input_omits_only_images(scanned_run, copied_run, capsys):
    write_shard(copied_run.parent / "data/b.parquet", range(40))
    report(copied_run, false_alarm_rate=0.2)
    all_images = set(extract_images(read_report_html(scanned_run)))
    assert set() < set(extract_images(read_report_html(copied_run))) < all_images

    shutil.rmtree(copied_run.parent / "data")
    report(copied_run, false_alarm_rate=0.2)
    assert extract_images(read_report_html(copied_run)) == []
    assert CHANGED_INPUT_MESSAGE in read_report_html(copied_run)
    assert CHANGED_INPUT_MESSAGE in capsys.readouterr().err
    assert read_report_json(copied_run)["examples"] == read_report_json(scanned_run)["examples"]


@pytest.mark.slow
@pytest.mark.parametrize("viewport_width", [375, 1280])
def test_page_renders_in_browser_without_scripts_or_requests(browser, scanned_run, viewport_width):
    page = browser.new_page(viewport={"width": viewport_width, "height": 700})
    requested_urls, console_messages = [], []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.on("console", lambda message: console_messages.append(message.text))
    page_url = (scanned_run / "report.html").as_uri()
    page.goto(page_url)
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")

    assert [url for url in requested_urls if not url.startswith("data:")] == [page_url]
    assert console_messages == []
    assert page.title().startswith("Failed")
    assert page.locator("script").count() == 0
    text = page.inner_text("body")
    assert text.startswith("Failed")
    assert DISPLAYED_MARKUP in text
    assert "<b>a&'\\u202eWWW" in text
    assert set(text).isdisjoint({"\u202e", "\x07"})
    assert page.evaluate("document.documentElement.scrollWidth") == viewport_width
    image_widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(image_widths) > 10
    assert all(image_widths)
    link_targets = page.evaluate("[...document.links].map(link => link.hash.slice(1))")
    element_ids = page.evaluate("[...document.querySelectorAll('[id]')].map(element => element.id)")
    assert set(link_targets) <= set(element_ids)

    # If escaping failed, the Content-Security-Policy would still block a script.
    page.evaluate("""document.body.append(Object.assign(
        document.createElement('script'), {textContent: 'document.title = "ran"'}))""")
    assert page.title().startswith("Failed")


@pytest.mark.slow
def test_report_on_s3_omits_images_during_outage(scanned_run, copied_run, s3, s3_server):
    update_run_state(copied_run, data=[(s3 / "data").url])
    s3_server.upload(copied_run.parent, s3)
    summary = report((s3 / "run").url, false_alarm_rate=0.2)
    assert summary.html == (s3 / "run/report.html").url
    page = (s3 / "run/report.html").read_bytes().decode()
    assert extract_images(page) == extract_images(read_report_html(scanned_run))
    assert (s3 / "run/report.json").read_json()["run"] == (s3 / "run").url

    s3_server.stop()
    start_time = time.monotonic()
    report(copied_run)
    assert time.monotonic() - start_time < 60  # A scan would retry for 300 s.
    assert extract_images(read_report_html(copied_run)) == []
