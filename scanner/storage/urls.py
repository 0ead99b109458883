"""Normalizes and validates the paths and URLs that a user provides."""

import os
import re

import fsspec

from scanner.errors import RefusedError, describe_error
from scanner.utils.redaction import SIGNED_QUERY_PATTERN, URL_PASSWORD_PATTERN, URL_USER_PATTERN

HTTP_PROTOCOLS = ("http", "https")
GCS_PROTOCOLS = ("gs", "gcs")
PROTOCOL_ALIASES = {"s3a": "s3", "local": "file"}
# In these, the text before an @ is a user name or a container. In others it would be a token.
PROTOCOLS_WITH_USER_NAME = ("abfs", "abfss", "az", "ftp", "hdfs", "sftp", "smb", "ssh", "webhdfs")
URL_PATTERN = re.compile(r"([a-z][\w+.-]*)://(.*)", re.I | re.S)
CHAINED_URL_PATTERN = re.compile(r"::\w+://")
SINGLE_SLASH_PATTERN = re.compile(r"(s3a?|gs|gcs|az|abfss?|https?):/(?!/)")


def normalize_url(path_or_url: str) -> str:
    """Return the canonical form of a path or URL.

    Returns:
        An absolute local path, or a URL that is safe to print and to store. Neither has a
        trailing slash.

    Raises:
        RefusedError: `path_or_url` is empty or malformed, contains credentials, or needs an
            fsspec client that is not installed.
    """
    if CHAINED_URL_PATTERN.search(path_or_url):
        raise RefusedError(
            "Chained URLs, such as simplecache::s3://, are not supported. Pass only the last URL."
        )
    if typo := SINGLE_SLASH_PATTERN.match(path_or_url):
        raise RefusedError(f"A URL starts with {typo[1]}:/ and needs two slashes: {typo[1]}://")
    match = URL_PATTERN.fullmatch(path_or_url)
    protocol, path = (match[1].lower(), match[2]) if match else ("file", path_or_url)
    protocol = PROTOCOL_ALIASES.get(protocol, protocol)
    if protocol == "file":
        path = re.sub("^localhost/", "/", path) if match else path
        if not path:
            raise RefusedError("A path is empty. Is a shell variable unset?")
        return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111
    _reject_credentials(protocol, path)
    if not path.strip("/") or (protocol == "s3" and path.startswith("/")):
        raise RefusedError(f"{path_or_url} has no bucket or host. Is a shell variable unset?")
    if protocol == "s3" and "?versionId=" in path:
        raise RefusedError(
            f"{path_or_url} has a versionId, but only an object's latest version can be read."
        )
    _require_client(protocol)
    return f"{protocol}://{path.rstrip('/')}"


def _reject_credentials(protocol: str, path: str) -> None:
    url = f"{protocol}://{''.join(path.split())}"
    has_s3_password = protocol == "s3" and re.match("(?!arn:)[^/]*:.*@", path)
    if URL_PASSWORD_PATTERN.search(url) or has_s3_password:
        credential_type = "a password"
    elif URL_USER_PATTERN.search(url) and protocol not in PROTOCOLS_WITH_USER_NAME:
        credential_type = "a user name or token"
    elif "?" in url and (protocol in HTTP_PROTOCOLS or SIGNED_QUERY_PATTERN.search(url)):
        credential_type = "a query string, possibly signed"
    else:
        return
    raise RefusedError(
        f"A URL contains {credential_type}, which would be stored in the run. "
        "Pass credentials through the environment or fsspec's configuration."
    )


def _require_client(protocol: str) -> None:
    try:
        fsspec.get_filesystem_class(protocol)
    except ValueError as error:
        raise RefusedError(f"fsspec does not support the protocol {protocol}://.") from error
    except ImportError as error:
        hint = "Install it with: pip install '.[s3]'" if protocol == "s3" else describe_error(error)
        raise RefusedError(
            f"{protocol}:// requires a package that is not installed. {hint}"
        ) from error
