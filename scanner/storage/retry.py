"""Retries storage requests through an outage, with exponential backoff.

A `RetryPolicy` holds the settings, and is passed to `call_with_retry`. What the process has
observed about its storage is private to this module, and is shared by all threads so that they
report an outage once and give up together.
"""

import logging
import math
import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Self

from scanner.errors import OutageError, RefusedError, UnreachableError, describe_error
from scanner.storage.client_errors import get_http_status, get_retry_after_seconds, is_transient
from scanner.utils.logging import ALLOW_REPEAT

logger = logging.getLogger(__name__)

OUTAGE_TIMEOUT_VARIABLE = "SHARDSCAN_OUTAGE_SECONDS"
MIN_SECONDS_BETWEEN_OUTAGES = 60  # failures closer together than this are one outage
CANCEL_POLL_INTERVAL_SECONDS = 0.1
THROTTLING_HTTP_STATUSES = (429, 503)  # they show that the address is right


@dataclass(frozen=True, kw_only=True)
class RetryPolicy:
    """How long, and how often, to retry a request that fails with a transient error.

    Attributes:
        retries_enabled: If false, the first transient error is final.
        outage_timeout_seconds: The timeout for storage that has responded to this process before.
        first_contact_timeout_seconds: The timeout for storage that has never responded. It is
            short because a wrong address is then more likely than an outage.
        initial_backoff_seconds: The first delay. It doubles after each attempt, with jitter.
        max_backoff_seconds: The upper bound of the delay.
        cancel_event: Setting it, from any thread, ends the retries made under this policy.
    """

    retries_enabled: bool = True
    outage_timeout_seconds: float = 300
    first_contact_timeout_seconds: float = 2.0
    initial_backoff_seconds: float = 0.1
    max_backoff_seconds: float = 3.0
    cancel_event: threading.Event | None = None

    @classmethod
    def from_environment(cls) -> Self:
        """Return the default policy, with the outage timeout from SHARDSCAN_OUTAGE_SECONDS.

        Raises:
            RefusedError: The variable is set and is not a non-negative integer.
        """
        if not (value := os.environ.get(OUTAGE_TIMEOUT_VARIABLE)):
            return cls()
        if not value.isdecimal():
            raise RefusedError(
                f"{OUTAGE_TIMEOUT_VARIABLE} must be an integer number of seconds, got {value!r}."
            )
        return cls(outage_timeout_seconds=int(value))


NO_RETRIES = RetryPolicy(retries_enabled=False)


class _OutageTracker:
    """The process's record of which storage has responded, and of the latest outage."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.reset()

    def reset(self) -> None:
        self.responsive_urls: set[str] = set()
        self.resume_times: dict[str, float] = {}  # from Retry-After, by storage URL
        self.last_failure_time = self._last_timeout_time = -math.inf
        # Not an Event: a signal handler sets it, and Event.set takes a lock.
        self.is_canceled = False

    def should_stop(self, policy: RetryPolicy) -> bool:
        is_event_set = policy.cancel_event is not None and policy.cancel_event.is_set()
        return self.is_canceled or is_event_set or not policy.retries_enabled

    def record_failure(
        self,
        storage_url: str,
        error_message: str,
        elapsed_seconds: float,
        retry_after_seconds: float,
        policy: RetryPolicy,
    ) -> None:
        """Record a transient error, and raise if the request must not be retried."""
        if storage_url not in self.responsive_urls:
            if elapsed_seconds >= policy.first_contact_timeout_seconds or self.should_stop(policy):
                raise UnreachableError(
                    f"Cannot reach {storage_url}: {error_message}. "
                    "Check the address or endpoint, and the network."
                )
            return
        timeout_seconds = policy.outage_timeout_seconds
        with self._lock:
            now = time.monotonic()
            is_new_outage = now - self.last_failure_time > MIN_SECONDS_BETWEEN_OUTAGES
            self.last_failure_time = now
            if elapsed_seconds >= timeout_seconds or retry_after_seconds > timeout_seconds:
                self._last_timeout_time = now
            # After one request times out, the others fail too instead of each waiting in full.
            if self.should_stop(policy) or now - self._last_timeout_time <= timeout_seconds:
                raise OutageError(
                    f"{storage_url} stopped responding and has not recovered: {error_message}."
                )
            resume_time = self.resume_times.get(storage_url, -math.inf)
            self.resume_times[storage_url] = max(resume_time, now + retry_after_seconds)
        if is_new_outage:
            logger.warning(
                "%s is not responding: %s. Retrying for up to %d s.",
                storage_url,
                error_message,
                timeout_seconds,
                extra=ALLOW_REPEAT,
            )


_tracker = _OutageTracker()
_scoped_policy: ContextVar[RetryPolicy | None] = ContextVar("retry_policy", default=None)


def call_with_retry[Result](
    storage_url: str, request: Callable[[], Result], policy: RetryPolicy
) -> Result:
    """Call `request`, retrying transient errors with exponential backoff.

    Any other error propagates, and counts as a response from the storage. A Retry-After header
    delays every request of this process to `storage_url`.

    Args:
        storage_url: The bucket or host that `request` contacts.
        request: An idempotent operation.
        policy: The timeouts and delays.

    Returns:
        The result of the first successful call.

    Raises:
        UnreachableError: `storage_url` never responded within the first-contact timeout.
        OutageError: The errors lasted for the outage timeout, Retry-After exceeds it, or the
            retries were canceled.
    """
    first_failure_time, backoff_seconds = math.inf, policy.initial_backoff_seconds
    while True:
        resume_time = _tracker.resume_times.get(storage_url, -math.inf)
        _sleep_unless_canceled(resume_time - time.monotonic(), policy)
        try:
            result = request()
        except Exception as error:  # each client has exception types of its own
            if not is_transient(error):
                _tracker.responsive_urls.add(storage_url)
                raise
            retry_after_seconds = get_retry_after_seconds(error)
            if get_http_status(error) in THROTTLING_HTTP_STATUSES:
                _tracker.responsive_urls.add(storage_url)
            # fsspec wraps the connection errors of an HTTP server in FileNotFoundError.
            wrapped_error = error.__cause__ if isinstance(error, FileNotFoundError) else None
            error_message = describe_error(wrapped_error or error).rstrip(".")
        else:
            _tracker.responsive_urls.add(storage_url)
            return result
        # Raised outside the handler, so that no traceback quotes the client's unredacted error.
        first_failure_time = min(first_failure_time, time.monotonic())
        elapsed_seconds = time.monotonic() - first_failure_time
        _tracker.record_failure(
            storage_url, error_message, elapsed_seconds, retry_after_seconds, policy
        )
        _sleep_unless_canceled(backoff_seconds * random.uniform(0.5, 1), policy)
        backoff_seconds = min(2 * backoff_seconds, policy.max_backoff_seconds)


def _sleep_unless_canceled(seconds: float, policy: RetryPolicy) -> None:
    deadline = time.monotonic() + seconds
    while not _tracker.should_stop(policy) and (remaining := deadline - time.monotonic()) > 0:
        time.sleep(min(remaining, CANCEL_POLL_INTERVAL_SECONDS))


@contextmanager
def use_retry_policy(policy: RetryPolicy) -> Iterator[None]:
    """Apply `policy` to the storage requests that the block makes.

    It covers the calling thread, the tasks that the block submits to a
    `ContextThreadPoolExecutor`, and later reads of the files that the block opens.
    """
    token = _scoped_policy.set(policy)
    try:
        yield
    finally:
        _scoped_policy.reset(token)


def get_retry_policy() -> RetryPolicy:
    """Return the policy of the innermost `use_retry_policy` block, else the default policy."""
    return _scoped_policy.get() or RetryPolicy.from_environment()


def get_last_outage_time() -> float:
    """Return the `time.monotonic()` of this process's latest failure in an outage, or -inf."""
    return _tracker.last_failure_time


def cancel_retries() -> None:
    """End all current and future retries in this process. Safe to call from a signal handler."""
    _tracker.is_canceled = True


def disable_outage_warnings() -> None:
    """Stop this process from logging outages. Workers call it, since the driver reports them."""
    logger.disabled = True


def reset_outage_state() -> None:
    """Restore the state of a new process: no storage contacted, no outage, retries allowed."""
    _tracker.reset()
    logger.disabled = False
