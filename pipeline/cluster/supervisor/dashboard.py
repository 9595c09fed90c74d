"""A dashboard that is built when someone first opens it, which keeps Bokeh's import out of every run's start."""

import asyncio
import sys
from importlib import import_module

from distributed import Scheduler
from tornado import web

_TURN_SECONDS = 0.0002  # for which the importing thread may keep the scheduler's waiting


def mount_on_demand(scheduler: Scheduler) -> None:
    scheduler.http_application.add_application(web.Application([(".*", _FirstVisit, {"scheduler": scheduler})]))


class _FirstVisit(web.RequestHandler):
    def initialize(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    async def get(self) -> None:
        """The import takes seconds, so the scheduler goes on beside it."""
        sys.setswitchinterval(_TURN_SECONDS)
        dashboard = await asyncio.to_thread(import_module, "distributed.dashboard.scheduler")
        routes = self._scheduler.http_application
        if self.application in routes.applications:
            routes.applications.remove(self.application)
            dashboard.connect(routes, self._scheduler.http_server, self._scheduler, prefix="/")
        self.redirect("/" + str(self.request.uri).lstrip("/\\"))
