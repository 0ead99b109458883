"""Mutual exclusion of writers, on storage that has no locks.

A contender writes a lease file of its own and then lists the others. Of two concurrent
contenders at least one sees the other, so they never both proceed. A lease ends when it expires,
or when its process is known to have exited.
"""

import os
import random
import socket
import threading
import time
import uuid
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

import psutil

from scanner.errors import RefusedError, StoppedError, StorageError
from scanner.storage.location import Location
from scanner.storage.metadata import StoredModel
from scanner.storage.retry import get_retry_policy, use_retry_policy

LEASES_DIRECTORY = "leases"
LEASE_DURATION_SECONDS = 90.0
RENEWALS_PER_DURATION = 6
MAX_ACQUIRE_ATTEMPTS = 3
MAX_ACQUIRE_BACKOFF_SECONDS = 0.3


class LeaseRecord(StoredModel):
    """The content of a lease file.

    Attributes:
        host: The holder's host name.
        pid: The holder's process id.
        pid_space: Identifies the boot and the PID namespace in which `pid` is valid.
        expires: The expiry time, in seconds since the Unix epoch.
    """

    host: str
    pid: int
    pid_space: str
    expires: float

    @property
    def is_active(self) -> bool:
        """Whether the lease has not expired and its holder may still be running."""
        if self.expires <= time.time():
            return False
        if self.pid_space != _get_pid_space():
            return True
        try:
            return psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False


class Lease:
    """A context manager that grants exclusive write access to a directory.

    A background thread renews the lease. Call `ensure_held` before publishing a result.

    Args:
        directory: The directory to lock. It need not exist.
        duration_seconds: How long the lease stays valid without a renewal.

    Attributes:
        file: This holder's lease file.
    """

    def __init__(
        self, directory: Location, duration_seconds: float = LEASE_DURATION_SECONDS
    ) -> None:
        self._directory, self._duration_seconds = directory, duration_seconds
        self.file = directory / LEASES_DIRECTORY / f"{uuid.uuid4().hex}.json"
        self._expiry_time = 0.0
        self._is_lost = self._is_new_directory = False
        self._renewal_lock = threading.Lock()
        self._released, self._retries_canceled = threading.Event(), threading.Event()
        self._renewal_thread = threading.Thread(target=self._renew_periodically, daemon=True)
        self._retry_policy = (
            None
            if directory.is_local
            else replace(get_retry_policy(), cancel_event=self._retries_canceled)
        )

    def __enter__(self) -> Self:
        """Acquire the lease.

        Raises:
            RefusedError: Another process holds it.
        """
        self._is_new_directory = not self._directory.exists()
        for _ in range(MAX_ACQUIRE_ATTEMPTS):
            try:
                self._expiry_time = self._write_record()
            except StorageError:  # an exiting holder may have just removed the empty directory
                self._expiry_time = self._write_record()
            if not (holder := self._find_active_lease()):
                self._renewal_thread.start()
                return self
            self.file.parent.remove_files([self.file.name])
            # Two simultaneous contenders both withdraw. The jitter lets one of them win next.
            time.sleep(random.uniform(0, MAX_ACQUIRE_BACKOFF_SECONDS))
        assert holder is not None
        raise RefusedError(
            f"Another command is still writing to {self._directory} (process {holder.pid} on "
            f"{holder.host}). Wait for it, or choose another --out. If it has crashed, its lease "
            f"expires in {holder.expires - time.time():.0f} s."
        )

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._released.set()
        if error_type:  # a failing command does not wait out an outage; its lease will expire
            self._retries_canceled.set()
        with self._use_cancelable_retries(), suppress(StorageError):
            self._renewal_thread.join()
            self.file.parent.remove_files([self.file.name])
        self.file.parent.remove_if_empty()
        if self._is_new_directory:
            self._directory.remove_if_empty()  # a refused command leaves nothing behind

    def ensure_held(self) -> None:
        """Renew the lease if it has expired, as it may after a long pause.

        Raises:
            StoppedError: Another process has acquired the directory in the meantime.
            StorageError: The renewal failed.
        """
        while time.time() > self._expiry_time and not self._is_lost:
            self._renew()
        if self._is_lost:
            raise StoppedError(
                "This process's lease expired while it was paused or disconnected, and another "
                f"took over {self._directory}."
            )

    def _use_cancelable_retries(self) -> AbstractContextManager[None]:
        return use_retry_policy(self._retry_policy) if self._retry_policy else nullcontext()

    def _renew_periodically(self) -> None:
        with self._use_cancelable_retries():
            while not self._released.wait(self._duration_seconds / RENEWALS_PER_DURATION):
                with suppress(StorageError):  # `ensure_held` retries if the lease expires
                    self._renew()

    def _renew(self) -> None:
        """Any request may block through an outage, so the clock is read after each one."""
        with self._renewal_lock:
            if self._is_lost or (not self.file.exists() and time.time() > self._expiry_time):
                self._is_lost = True
                return
            new_expiry_time = self._write_record()
            has_lapsed = time.time() > self._expiry_time
            self._is_lost = has_lapsed and self._find_active_lease() is not None
            self._expiry_time = new_expiry_time

    def _write_record(self) -> float:
        """Write this holder's lease file, and return its expiry time."""
        record = LeaseRecord(
            host=socket.gethostname(),
            pid=os.getpid(),
            pid_space=_get_pid_space(),
            expires=time.time() + self._duration_seconds,
        )
        self.file.write_model(record)
        return record.expires

    def _find_active_lease(self) -> LeaseRecord | None:
        """Return another holder's active lease, if any, and remove the inactive ones."""
        leases_directory = self.file.parent
        for name in leases_directory.list_names():
            if name == self.file.name or not name.endswith(".json"):
                continue
            try:
                record = (leases_directory / name).read_model(LeaseRecord)
            except StorageError:
                if not (leases_directory / name).exists():
                    continue  # released since the listing
                raise
            if record.is_active:
                return record
            leases_directory.remove_files([name])
        return None


def _get_pid_space() -> str:
    """Return a string that two processes share only if process ids mean the same to both."""
    with suppress(OSError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot_id} {Path('/proc/self/ns/pid').readlink()}"
    return socket.gethostname()
