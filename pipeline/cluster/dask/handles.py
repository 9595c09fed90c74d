"""What the driver knows of one worker."""

import asyncio
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pipeline.base.role import Tag
from pipeline.cluster import worker_health, worker_process
from pipeline.cluster.jobs import Shared, WorkerInfo

if TYPE_CHECKING:
    from distributed import Future


@dataclass(eq=False)
class WorkerHandle:
    """One life of one worker."""

    address: str
    about: worker_process.WorkerDetails
    death: asyncio.Future[worker_health.Exit]
    busy: bool = False
    step: str = ""  # the name and the key of the last task that we gave it
    task: str = ""
    is_behind_another: bool = False  # that task waits for one of another run
    restart_reason: str = ""  # if we have ended it
    memory_peaks: list[int] = field(default_factory=list)  # since it was last given new data or a new kind of step
    steps_seen: set[str] = field(default_factory=set)
    copies: dict[Shared | str, "Future"] = field(default_factory=dict)  # shared values, and anchors by step name
    healthy: set[Tag | None] = field(default_factory=set)

    @property
    def info(self) -> WorkerInfo:
        return self.about.info

    @property
    def process(self) -> worker_health.WorkerProcess:
        return self.about.process

    def drop_copies(self) -> None:
        while self.copies:
            self.copies.popitem()[1].release()
