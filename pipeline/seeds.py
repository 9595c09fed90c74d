"""Seeds that depend on what is being fitted, never on where or in what order."""

import hashlib
import json


def derive_seed(*parts: int | str | None) -> int:
    """A 31-bit seed from a run's seed and whatever identifies its use, the same in every process."""
    digest = hashlib.blake2b(json.dumps(parts).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "big") >> 1
