"""`start_cluster` and `map`: the isolated workers, for users' own work."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Literal, Unpack

from pipeline.api.keywords import ClusterKeywords, PlacementKeywords
from pipeline.api.session import Logged, in_callers_process, session_for, warm_cluster, with_cluster_defaults
from pipeline.api.signatures import listing_keywords
from pipeline.base.messages import Caution
from pipeline.cluster.dask.opening import standing_cluster
from pipeline.cluster.map import map_items
from pipeline.flows.gpu_needs import gpu_needs
from pipeline.spec.settings import Joining, Placement
from pipeline.spec.sources import validate

if TYPE_CHECKING:
    from distributed import Client


class WarmCluster:
    """Workers that stay up until `close`, the end of a `with` block, or the end of this process."""

    def __init__(self, placement: Joining) -> None:
        stack, needs = ExitStack(), gpu_needs(placement.model)
        opening = standing_cluster(
            placement, needs.tags, checks=needs.checks, notify=Logged().notice, host=placement.host
        )
        workers = stack.enter_context(opening)
        self.placement, self.client, self.dashboard_link = placement, workers.client, workers.dashboard_link
        self._close = weakref.finalize(self, stack.close)

    def close(self) -> None:
        """Stop the workers."""
        self._close()

    def __enter__(self) -> "Client":
        self._token = warm_cluster.set(self)
        return self.client

    def __exit__(self, *error: Any) -> None:
        warm_cluster.reset(self._token)
        self.close()

    def __repr__(self) -> str:
        return f"<manyfit cluster, {f'dashboard at {self.dashboard_link}' if self._close.alive else 'closed'}>"


@listing_keywords(Joining, ClusterKeywords)
def start_cluster(**settings: Unpack[ClusterKeywords]) -> WarmCluster:
    """Start workers that later calls reuse, with Keras imported and programs compiled once.

    `with start_cluster() as client:` gives a Dask client, which calls inside the block use by default. In a notebook,
    keep the result, pass it as `client=`, and end with its `close()`. The stages of `model=` decide how several GPUs
    are shared out. With `scheduler=`, the workers join it, and listen on `host=`.
    """
    with in_callers_process():
        return WarmCluster(validate(Joining, dict(settings)))


@listing_keywords(Placement, PlacementKeywords)
def map(
    fn: Callable[..., Any],
    items: Iterable[Any],
    *,
    device: Literal["cpu", "gpu", "auto"] = "auto",
    setup: Callable[[], Any] | None = None,
    client: Any = None,
    **settings: Unpack[PlacementKeywords],
) -> list[Any]:
    """`[fn(item) for item in items]`, on workers that each have their own GPU or share of the cores.

    fn: each worker unpickles it once, so a Numba kernel compiles once there.
    device: `"gpu"` is an error without a GPU, and `"auto"` falls back with a notice. A GPU needs only dask-cuda.
    setup: runs once in each worker, and after a restart. If it returns anything, `fn` is called as `fn(item, that)`.
    client: a Dask client, or the result of `start_cluster`.

    An item that runs out of GPU memory is retried with half as many items at once, down to one. Only JAX is held to
    the budget here. When an item fails, the `RunError`'s `results` holds the finished ones by position.
    """
    keywords, client = with_cluster_defaults(settings, client)
    with in_callers_process(), session_for(validate(Placement, keywords), client) as session:
        try:
            return map_items(session.cluster, fn, items, device=device, setup=setup, notify=session.notify)
        finally:
            for notice in session.notices:  # there is no summary to carry them
                session.warn(Caution("notice", notice))
