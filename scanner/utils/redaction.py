"""Removes credentials from messages, and therefore from the files that store messages."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

REDACTED = "***"
MIN_SECRET_LENGTH = 8  # redacting every "test" or "minio" would corrupt ordinary words
STORAGE_VARIABLE_PREFIXES = ("AWS_", "AZURE_", "FSSPEC_", "GOOGLE_", "HF_")
# The environment variable that overrides each file's path, and the default path.
AWS_CONFIG_FILES = {
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    "AWS_CONFIG_FILE": "~/.aws/config",
}
SECRET_NAME_PATTERN = re.compile(
    r"(key|key_id|secret|token|password|username|connection_string)$", re.I
)
ENDPOINT_USERINFO_PATTERN = re.compile(r"(?:\w+://)?(.+)@")
CONFIG_LINE_PATTERN = re.compile(r"^[ \t]*(\w+)[ \t]*[=:][ \t]*(\S+)", re.M)

# A password may contain slashes, so the text after the colon distinguishes it from a port.
URL_PASSWORD_PATTERN = re.compile(r"(?<=://)(?!\[|arn:)[^/\s]*:(?!\d{1,5}(?:[/\s]|$))\S*(?=@)")
URL_USER_PATTERN = re.compile(r"(?<=://)[^/\s]+(?=@)")
SIGNED_QUERY_PATTERN = re.compile(
    r"(?:(?<=[?&])(?:sig|[\w-]*(?:token|password|secret|api_?key))"
    r"|\b[\w-]*(?:signature|credential|accesskeyid))=[^\s&,'\"]+",
    re.I,
)
# Credentials that S3 repeats in its error responses.
S3_RESPONSE_SECRET_PATTERN = re.compile(
    r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b|<(AWSAccessKeyId|SignatureProvided|Token-0)>[^<]*</\1>"
)
CREDENTIAL_PATTERNS = (
    URL_PASSWORD_PATTERN,
    URL_USER_PATTERN,
    SIGNED_QUERY_PATTERN,
    S3_RESPONSE_SECRET_PATTERN,
)


def redact_credentials(text: str) -> str:
    """Replace the configured secrets in `text`, and anything shaped like a credential, by "***".

    Secrets are read from the environment, fsspec's configuration and the AWS configuration files.
    """
    for secret in sorted(set(_iter_configured_secrets()), key=len, reverse=True):
        url_encoded_secret = quote(secret, safe="", errors="replace")
        text = text.replace(secret, REDACTED).replace(url_encoded_secret, REDACTED)
    for pattern in CREDENTIAL_PATTERNS:
        text = pattern.sub(REDACTED, text)
    return text


def _iter_configured_secrets() -> Iterator[str]:
    from fsspec.config import conf as fsspec_config  # imported lazily to keep `--help` fast

    variables = (name for name in os.environ if name.startswith(STORAGE_VARIABLE_PREFIXES))
    yield from _iter_secrets({name: os.environ.get(name) for name in variables})
    yield from _iter_secrets(dict(fsspec_config))
    for variable, default_path in AWS_CONFIG_FILES.items():
        with suppress(OSError, RuntimeError):  # no such file, or no home directory
            path = Path(os.environ.get(variable, default_path)).expanduser()
            for name, value in CONFIG_LINE_PATTERN.findall(path.read_text(errors="replace")):
                yield from _iter_secrets({name: value})


def _iter_secrets(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _iter_secrets(value)
        elif not isinstance(value, str):
            continue
        elif SECRET_NAME_PATTERN.search(str(name)) and len(value) >= MIN_SECRET_LENGTH:
            yield value
        elif "endpoint" in str(name).lower() and (match := ENDPOINT_USERINFO_PATTERN.match(value)):
            yield match[1]
