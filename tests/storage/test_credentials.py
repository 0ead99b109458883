"""Lost credentials stop a command, and only an error of one object is recorded against it."""

import json
import sys
from datetime import UTC, datetime, timedelta

import fsspec
import pytest

import scanner
from scanner.data.errors import ShardError, translate_read_errors
from scanner.errors import OutageError, StoppedError, UnreachableError
from scanner.storage.client_errors import CREDENTIAL_ERRORS
from scanner.storage.location import Location
from tests.storage.mock_stores import build_json_response
from tests.support import query_rows, write_shards

STORAGE_WIDE_ERRORS = [
    ("s3", 400, "ExpiredToken"),
    ("s3", 403, "InvalidAccessKeyId"),
    ("s3", 403, "AccessDenied"),
    ("s3", 404, "NoSuchBucket"),
    ("gcs", 401, "Invalid Credentials"),
    ("gcs", 401, "Anonymous caller does not have storage.objects.get access"),
    ("gcs", 403, "The billing account is disabled"),
    ("hub", 401, "Invalid credentials in Authorization header"),
    ("hub", 403, "GatedRepo"),
    ("hub", 403, "The token lacks the permission"),
    ("hub", 404, "RepoNotFound"),
]


def add_files(store, *names):
    store.files |= dict.fromkeys(names, b"0123456789")
    return [Location(store.root_url) / name for name in names]


@pytest.mark.parametrize(("store", "status", "code"), STORAGE_WIDE_ERRORS, indirect=["store"])
def test_storage_wide_error_is_never_a_shard_error(store, status, code):
    first, second = add_files(store, "data/a", "data/b")
    file = first.open()
    store.inject_fault = lambda _: store.build_error(status, code)
    for request in (file.read, second.read_if_small, second.open, first.parent.list_names):
        with pytest.raises(OutageError) as error_info, translate_read_errors():
            request()
        assert error_info.value.exit_code == 4
    store.queue_faults()
    assert second.read_bytes() == b"0123456789"


@pytest.mark.parametrize("store", ["s3", "gcs", "hub"], indirect=True)
def test_new_process_detects_revoked_credentials(store):
    (location,) = add_files(store, "data/a")
    store.inject_fault = lambda _: store.build_error(403, "AccessDenied")
    with pytest.raises(UnreachableError, match="Check the credentials"), translate_read_errors():
        location.read_if_small()


@pytest.mark.parametrize(
    ("store", "status", "code"),
    [
        ("s3", 403, "AccessDenied"),
        ("gcs", 403, "Access denied"),
        ("gcs", 401, "Anonymous caller does not have storage.objects.get access"),
        ("hub", 403, "Blocked"),
    ],
    indirect=["store"],
)
def test_one_forbidden_or_missing_object_is_a_shard_error(store, status, code):
    readable, forbidden = add_files(store, "data/readable", "data/forbidden")
    response = store.build_error(status, code)
    store.inject_fault = lambda request: response if "forbidden" in request.path else None
    for _ in ("before any read", "after a read"):
        with pytest.raises(ShardError, match="enied"), translate_read_errors():
            forbidden.read_if_small()
        with pytest.raises(FileNotFoundError):
            (readable.parent / "missing").read_if_small()
        readable.read_bytes()


def test_readable_output_does_not_hide_revoked_input(mock_s3):
    *others, shard = add_files(mock_s3, "data/a", "run/state", "data/b")
    for location in others:
        location.read_bytes()
    response = mock_s3.build_error(403, "AccessDenied")
    mock_s3.inject_fault = lambda request: response if "/data/" in request.path else None
    with pytest.raises(OutageError):
        shard.read_bytes()


def test_rejection_that_ends_before_the_probe_is_retried(mock_s3):
    (location,) = add_files(mock_s3, "data/a")
    mock_s3.queue_faults(mock_s3.build_error(403, "AccessDenied"))
    assert location.read_bytes() == b"0123456789"


def test_renewed_s3_credentials_are_loaded(mock_s3, monkeypatch):
    (location,) = add_files(mock_s3, "a")
    location.read_bytes()
    response = mock_s3.build_error(400, "ExpiredToken")
    mock_s3.inject_fault = lambda r: None if "RENEWED" in r.headers["authorization"] else response
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "RENEWED")
    assert location.read_bytes() == b"0123456789"


@pytest.mark.parametrize("has_expired_output", [False, True])
def test_failed_aws_refresh_is_an_outage(mock_s3, monkeypatch, tmp_path, has_expired_output):
    """A `credential_process` fails, or returns credentials that have already expired."""

    def write_credentials(lifetime_seconds):
        expiry = (datetime.now(UTC) + timedelta(seconds=lifetime_seconds)).isoformat()
        keys = {"Version": 1, "AccessKeyId": "a", "SecretAccessKey": "b", "Expiration": expiry}
        credentials_path.write_text(json.dumps(keys))

    credentials_path = tmp_path / "credentials.json"
    (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {credentials_path}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    (location,) = add_files(mock_s3, "a")
    if has_expired_output:
        write_credentials(-60)
    with pytest.raises(OutageError), translate_read_errors():
        location.read_if_small()
    write_credentials(3600)
    assert location.read_bytes() == b"0123456789"


def test_failed_google_refresh_is_an_outage(mock_gcs, monkeypatch):
    from google.oauth2.credentials import Credentials

    token_uri = f"{mock_gcs.endpoint}/token"
    credentials = Credentials(
        "token", refresh_token="a", token_uri=token_uri, client_id="b", client_secret="c"
    )
    monkeypatch.setitem(fsspec.config.conf, "gs", {"token": credentials})
    (location,) = add_files(mock_gcs, "a")
    location.read_bytes()
    credentials.expiry = datetime(2000, 1, 1)
    mock_gcs.inject_fault = lambda _: build_json_response({"error": "invalid_grant"}, 400)
    with pytest.raises(OutageError), translate_read_errors():
        location.read_if_small()
    assert mock_gcs.requests[-1].path == "/token"


@pytest.mark.parametrize("module_name", CREDENTIAL_ERRORS)
def test_listed_credential_error_types_exist(module_name):
    pytest.importorskip(module_name)
    assert all(hasattr(sys.modules[module_name], name) for name in CREDENTIAL_ERRORS[module_name])


@pytest.mark.slow
def test_scan_stops_when_the_session_expires_and_then_resumes(mock_s3, reference, tmp_path):
    for path in write_shards(tmp_path / "data", [5, 5, 5]).iterdir():
        mock_s3.files[f"data/{path.name}"] = path.read_bytes()
    run, expired_response = tmp_path / "run", mock_s3.build_error(400, "ExpiredToken")
    forbidden_response = mock_s3.build_error(403, "AccessDenied")

    def expire_during_scoring(request):
        is_scoring = request.method == "GET" and (run / "shardscan-run.json").exists()
        return expired_response if is_scoring and request.path.endswith(".parquet") else None

    mock_s3.inject_fault = expire_during_scoring
    with pytest.raises((StoppedError, scanner.RefusedError), match="ExpiredToken"):
        scanner.scan("s3://bucket/data", run, reference=reference, workers=1)
    assert list(run.glob("scores/*")) == []

    mock_s3.inject_fault = lambda r: forbidden_response if "b.parquet" in r.path else None
    summary = scanner.scan("s3://bucket/data", run, reference=reference, workers=1)
    assert list(summary.unreadable_shards) == ["b.parquet"]
    assert query_rows(run, "SELECT status, count(*) FROM scores GROUP BY ALL") == [("ok", 10)]
