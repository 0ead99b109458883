"""Normalization and validation of paths and URLs."""

import re
import sys

import pytest

from scanner.errors import RefusedError
from scanner.storage.location import Location
from scanner.utils.redaction import redact_credentials
from tests.storage.constants import SECRET, SPECIAL_NAME


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("file:///a b/[c]%41/", "/a b/[c]%41"),
        ("file://localhost/a", "/a"),
        ("local:///a/../b", "/b"),
        ("/a::b/c:d@e", "/a::b/c:d@e"),
        (f"S3A://b/{SPECIAL_NAME}/", f"s3://b/{SPECIAL_NAME}"),
        ("s3://b/12:30/logo@2x.png", "s3://b/12:30/logo@2x.png"),
        ("http://127.0.0.1:80/logo@2x.png", "http://127.0.0.1:80/logo@2x.png"),
    ],
)
def test_url_is_normalized_and_needs_no_redaction(url, expected):
    assert Location.parse(url).url == redact_credentials(expected) == expected


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (f"s3://me:{SECRET}@b/x", "password"),
        (f"s3://me:12/{SECRET}/x@b/x", "password"),
        (f"https://me@home:a/{SECRET}@127.0.0.1/x", "password"),
        (f"https://{SECRET}@127.0.0.1/x", "token"),
        (f"https://127.0.0.1/x?anything={SECRET}", "query string"),
        (f"s3://b/x?X-Amz-Signature={SECRET}", "query string"),
        (f"simplecache::s3://me:{SECRET}@b/x", "Chained"),
        ("s3://b/x?versionId=1", "has a versionId"),
        ("s4://b/x", "does not support the protocol s4://"),
        ("s3:/b/x", "two slashes"),
        ("s3:///x", "no bucket"),
    ],
)
def test_invalid_url_is_refused_without_quoting_its_secret(url, message):
    with pytest.raises(RefusedError, match=f"^(?!.*{SECRET}).*{message}"):
        Location.parse(url)


def test_missing_s3fs_error_gives_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    with pytest.raises(RefusedError, match=re.escape("pip install '.[s3]'")):
        Location.parse("s3://b/x")
