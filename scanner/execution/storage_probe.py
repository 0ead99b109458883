"""Verifies that a node sees the same storage as the driver."""

import socket
import uuid
from dataclasses import dataclass

from scanner.errors import StorageError
from scanner.storage.location import Location


@dataclass(frozen=True, kw_only=True)
class StorageProbe:
    """Files that the driver sees, and that every node must see too.

    Attributes:
        input_sizes: A few input files, with their sizes in bytes.
        lease_file: The command's lease. It was just created, so a directory at the same path on
            a node's own disk does not contain it.
    """

    input_sizes: dict[Location, int]
    lease_file: Location

    def find_access_error(self) -> str | None:
        """Return a message if this node cannot read the inputs or write the output, else None."""
        node = f"Node {socket.gethostname()}"
        lease_directory = self.lease_file.parent
        try:
            for file, size in self.input_sizes.items():
                if not file.exists() or file.get_version().size != size:
                    return f"{node} does not see the input {file} as the driver does."
            if not self.lease_file.exists():
                return f"{node} does not see the output {lease_directory.parent}."
            probe_name = f".{uuid.uuid4().hex}.probe"
            (lease_directory / probe_name).write_bytes(b"")
            lease_directory.remove_files([probe_name])
        except StorageError as error:
            return f"{node}: {error}."
        return None
