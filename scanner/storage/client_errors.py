"""Classifies the exceptions of storage clients, whose packages are optional dependencies."""

import re
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus

from scanner.errors import iter_causes

FILE_CHANGED_MESSAGE = "the file changed while it was being read"

# 501 (Not Implemented) and 505 (HTTP Version Not Supported) are permanent.
TRANSIENT_HTTP_STATUSES = {408, 429, *range(500, 600)} - {501, 505}
TRANSIENT_S3_CODES = {"RequestTimeout", "SlowDown", "Throttling", "XAmzContentSHA256Mismatch"}
# The exception classes of connection failures, by the module that exports them.
TRANSIENT_ERRORS = {
    "builtins": ("ConnectionError", "TimeoutError"),
    "socket": ("gaierror",),
    "asyncio": ("IncompleteReadError",),
    "http.client": ("IncompleteRead",),
    "aiohttp": ("ClientConnectionError", "ClientPayloadError"),
    "azure.core.exceptions": ("IncompleteReadError", "ServiceRequestError", "ServiceResponseError"),
    "botocore.exceptions": ("ConnectionError", "HTTPClientError", "IncompleteReadError"),
    "botocore.parsers": ("ResponseParserError",),
    "gcsfs.retry": ("ChecksumError",),
    "httpx": ("NetworkError", "ProxyError", "RemoteProtocolError", "TimeoutException"),
    "httpx2": ("NetworkError", "ProxyError", "RemoteProtocolError", "TimeoutException"),
    "requests.exceptions": ("ConnectionError",),
    "urllib3.exceptions": ("TimeoutError",),
}
# After a connection error, huggingface_hub closes the client that all threads share.
CLOSED_CLIENT_MESSAGE = "Cannot send a request, as the client has been closed."

CREDENTIAL_S3_CODES = {
    "AccountProblem",
    "AllAccessDisabled",
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "RequestExpired",
    "RequestTimeTooSkewed",
    "TokenRefreshRequired",
}
# The exception classes of failures to obtain or refresh credentials, or to access a repository.
CREDENTIAL_ERRORS = {
    "azure.core.exceptions": ("ClientAuthenticationError",),
    "botocore.exceptions": (
        "CredentialRetrievalError",
        "LoginError",
        "MetadataRetrievalError",
        "NoAuthTokenError",
        "NoCredentialsError",
        "PartialCredentialsError",
        "RefreshWithMFAUnsupportedError",
        "SSOError",
        "TokenRetrievalError",
    ),
    "google.auth.exceptions": ("GoogleAuthError",),
    "huggingface_hub.errors": (
        "BucketNotFoundError",
        "DisabledRepoError",
        "LocalTokenNotFoundError",
        "OIDCError",
        "RepositoryNotFoundError",  # also the response for a private or gated repository
    ),
}
AWS_REFRESH_OPERATIONS = ("AssumeRole", "CreateToken", "GetRoleCredentials")
AWS_STALE_REFRESH_MESSAGE = "refreshed credentials are still expired"  # in a plain RuntimeError
# These describe the requested file, so the storage has accepted the request.
FILE_HTTP_STATUSES = {404, 410, 412, 416}
# The hub's RateLimit header, when no request remains. Group 1 is the seconds until the reset.
EXHAUSTED_RATE_LIMIT_PATTERN = re.compile(r"\br=0\s*;\s*t=(\d+)")


def get_http_status(error: BaseException) -> int | None:
    """Return the HTTP status that `error` or one of its causes carries, if any."""
    for cause in iter_causes(error):
        if isinstance(response := getattr(cause, "response", None), dict):
            return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
        for attribute in ("status", "status_code", "code"):
            status = getattr(cause, attribute, None) or getattr(response, attribute, None)
            if isinstance(status, int):
                return status
        if type(cause) is OSError and str(cause).startswith("Forbidden: "):  # from gcsfs
            return HTTPStatus.FORBIDDEN
    return None


def get_s3_error_code(error: BaseException) -> str | None:
    """Return the S3 error code, such as "SlowDown", of `error` or one of its causes, if any."""
    for cause in iter_causes(error):
        if isinstance(response := getattr(cause, "response", None), dict):
            code: str | None = response.get("Error", {}).get("Code")
            return code
    return None


def get_retry_after_seconds(error: BaseException) -> float:
    """Return the delay that the response's Retry-After or RateLimit header requests, or 0."""
    for cause in iter_causes(error):
        if isinstance(response := getattr(cause, "response", cause), dict):
            headers = response.get("ResponseMetadata", {}).get("HTTPHeaders")
        else:
            headers = getattr(response, "headers", None)
        if not isinstance(headers, Mapping):
            continue
        if (retry_after := headers.get("retry-after", "").strip()).isdecimal():
            return float(retry_after)
        with suppress(ValueError, OverflowError):
            if date := parsedate_tz(retry_after):
                return max(mktime_tz(date) - time.time(), 0)
        if match := EXHAUSTED_RATE_LIMIT_PATTERN.search(headers.get("ratelimit", "")):
            return float(match[1])
    return 0


def is_transient(error: BaseException) -> bool:
    """Return whether a request that raised `error` may succeed if it is repeated.

    The causes count too, because fsspec reports an HTTP server that is down as a missing file.
    """
    return (
        _has_cause(error, TRANSIENT_ERRORS)
        or str(error) == CLOSED_CLIENT_MESSAGE
        or get_http_status(error) in TRANSIENT_HTTP_STATUSES
        or get_s3_error_code(error) in TRANSIENT_S3_CODES
    )


def is_credential_error(error: BaseException) -> bool:
    """Return whether `error` shows that the credentials are invalid, whichever file is read."""
    if get_http_status(error) == HTTPStatus.UNAUTHORIZED:
        # A web server may protect one path, and GCS sends 401 for a public bucket's private object.
        is_web_server = _has_cause(error, {"aiohttp": ("ClientResponseError",)})
        return not is_web_server and "Anonymous caller" not in str(error)
    return (
        _has_cause(error, CREDENTIAL_ERRORS)
        or get_s3_error_code(error) in CREDENTIAL_S3_CODES
        or (isinstance(error, RuntimeError) and AWS_STALE_REFRESH_MESSAGE in str(error))
        or any(
            getattr(cause, "operation_name", "").startswith(AWS_REFRESH_OPERATIONS)
            for cause in iter_causes(error)
        )
    )


def is_rejection(error: BaseException) -> bool:
    """Return whether the server refused a request, either for its file or for its credentials.

    Any error status may mean either. For example, S3 answers HEAD with a bare 400 once a session
    token has expired.
    """
    if status := get_http_status(error):
        return status >= HTTPStatus.MULTIPLE_CHOICES and status not in FILE_HTTP_STATUSES
    return isinstance(error, PermissionError)


def is_missing_credentials(error: BaseException) -> bool:
    """Return whether `error` reports that botocore found no credentials."""
    return _has_cause(error, {"botocore.exceptions": ("NoCredentialsError",)})


def _has_cause(error: BaseException, class_names: Mapping[str, tuple[str, ...]]) -> bool:
    """Look up classes without importing: a module that is not imported has raised nothing."""
    error_types = tuple(
        error_type
        for module_name, names in class_names.items()
        for name in names
        if (error_type := getattr(sys.modules.get(module_name), name, None))
    )
    return any(isinstance(cause, error_types) for cause in iter_causes(error))
