"""Carries out the core's downloads, transfers and evictions, and passes their outcomes back."""

import asyncio
import logging

from hyperfed.kube import KubeClient
from hyperfed_agent.core.workdirs.work import Download, Evict, Failure, Stop, Transfer, Work
from hyperfed_agent.driver import Driver
from hyperfed_agent.workdirs.download import Downloader
from hyperfed_agent.workdirs.files import BundleFiles
from hyperfed_agent.workdirs.transfer import transfer

log = logging.getLogger(__name__)


class DeliveryWorker:
    def __init__(
        self,
        driver: Driver,
        client: KubeClient,
        files: BundleFiles,
        downloader: Downloader,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._driver, self._client, self._files = driver, client, files
        self._downloader, self._tasks = downloader, tasks
        self._running: dict[Download | Transfer, asyncio.Task[None]] = {}
        driver.core.deliveries.found(files.sizes())

    def take(self, work: Work) -> None:
        match work:
            case Evict(bundle):
                self._files.remove(bundle)
            case Stop(stopped):
                self._running.pop(stopped).cancel()
            case _:
                self._running[work] = self._tasks.create_task(self._run(work), name="workdir")

    async def _run(self, work: Download | Transfer) -> None:
        bundle, deliveries = work.bundle, self._driver.core.deliveries
        try:
            if isinstance(work, Download):
                failure = await self._downloader.download(bundle)
            else:
                failure = await transfer(self._client, work, self._files.path(bundle))
        except Exception:
            # One job's files are no reason to stop looking after the others.
            log.exception("can't deliver %s", bundle.digest)
            failure = Failure("the agent failed; its log has the cause")
        if self._running.get(work) is not asyncio.current_task():
            return  # A library has turned its cancellation into an error.
        del self._running[work]
        if isinstance(work, Download):
            what = f"download {bundle.digest} of {bundle.namespace}"
            deliveries.downloaded(bundle, self._files.size(bundle), failure, self._driver.now())
        else:
            what = f"unpack {bundle.digest} in pod {bundle.namespace}/{work.pod}"
            deliveries.transferred(work, failure, self._driver.now())
        log.info("%s: %r", what, failure.message if failure else "done")
        self._driver.wake()
