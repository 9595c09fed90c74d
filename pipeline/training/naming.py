"""Building a model with the automatic names that it would have as the first in a new process.

Keras numbers its layers and metrics without end, so `val_auc` would be `val_auc_7` in the eighth fit. It counts for
each thread, and its only public reset, `clear_session`, takes ten times as long as a build.
"""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import keras

from pipeline.runtime import in_new_thread
from pipeline.training.layers import layers_of
from pipeline.training.signature import keras_objects_in

T = TypeVar("T")


def as_first_build(work: Callable[[], T], builder: Callable[[], Any]) -> T:
    """Run `work`, which calls `builder`. Names that it can already reach, such as a pretrained base's, stay taken."""
    taken = {
        part.name
        for thing in keras_objects_in(builder)
        for part in (layers_of(thing) if isinstance(thing, keras.Layer) else [thing])
    }

    def run() -> T:
        for prefix, count in _counts(taken).items():
            for _ in range(count):
                keras.backend.get_uid(prefix)
        return work()

    return in_new_thread(run)


def _counts(names: set[str]) -> dict[str, int]:
    """How far each counter must have gone to give these names: `dense_2` is the third `dense`."""
    counts: dict[str, int] = {}
    for name in names:
        numbered = re.fullmatch(r"(.+)_(\d{1,4})", name)
        prefix, count = (numbered[1], int(numbered[2]) + 1) if numbered else (name, 1)
        counts[prefix] = max(counts.get(prefix, 0), count)
    return counts
