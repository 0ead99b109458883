"""Content hashes. They name stored files, so their output must never change."""

import hashlib
import json


def compute_digest(*parts: object, length: int = 16) -> str:
    """Return a truncated SHA-256 hex digest of `parts`.

    Args:
        *parts: Byte strings or JSON-serializable values. Their order and boundaries affect the
            digest; the order of dictionary keys does not.
        length: The number of hex digits to return.
    """
    hasher = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else json.dumps(part, sort_keys=True).encode()
        hasher.update(len(data).to_bytes(8, "little"))
        hasher.update(data)
    return hasher.hexdigest()[:length]


def compute_hash64(data: bytes) -> int:
    """Return the first 64 bits of the SHA-256 of `data`, as a signed big-endian integer."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8], signed=True)
