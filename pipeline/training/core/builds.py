"""The builds of the core, and their files. The package's build hook reads this too, so it imports nothing of ours."""

import hashlib
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).parent
_FLAGS = ("-O3", "-shared", "-fPIC", "-fno-math-errno", "-ffp-contract=fast", "-fvisibility=hidden")


class Build(NamedTuple):
    lanes: int  # floats in a vector
    instructions: tuple[str, ...]

    @property
    def flags(self) -> tuple[str, ...]:
        return *_FLAGS, f"-DLANES={self.lanes}", *self.instructions


# The widest first. All but the last are for x86-64, and that one uses SSE2 there and NEON on ARM.
BUILDS = {
    "avx512": Build(16, ("-mavx2", "-mfma", "-mavx512f", "-mavx512dq", "-mavx512vl")),
    "avx2": Build(8, ("-mavx2", "-mfma")),
    "portable": Build(4, ()),
}


@cache
def source_digest() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(FOLDER.glob("*.[ch]")))).hexdigest()[:8]


def file_of(name: str) -> Path:
    """Named after the sources, so that a checkout never loads a build of other ones."""
    suffix = "dll" if sys.platform == "win32" else "so"
    return FOLDER / f"{name}-{source_digest()}.{suffix}"
