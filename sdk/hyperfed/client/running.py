"""Submits a command as a job: packs and uploads its folder, and creates the job exactly once."""

import os
import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING

from hyperfed import errors, manifests
from hyperfed.client.bundles import Progress
from hyperfed.client.connection import Connection, UnsentError
from hyperfed.client.manifest_warnings import warn
from hyperfed.jsontypes import Json
from hyperfed.kinds.paths import with_entries
from hyperfed.registry import HYPERJOB, SECRET
from hyperfed.resources import Resource
from hyperfed.run.container import secret_names
from hyperfed.run.manifest import run_manifest
from hyperfed.run.naming import generated_name
from hyperfed.run.options import JobOptions, default_image

if TYPE_CHECKING:
    from hyperfed.bundles.packing import Bundle
    from hyperfed.client.asynchronous import AsyncClient

_SUBMISSION = "run.hyperfed.io/submission"
"""Annotation: a random value, by which a call that lost the hub's answer knows its own job."""


class Submission:
    def __init__(
        self, hub: "AsyncClient", connection: Connection, namespace: str, timeout: float
    ) -> None:
        self._hub, self._connection = hub, connection
        self._namespace, self._timeout = namespace, timeout

    async def run(
        self,
        command: Sequence[str],
        name: str | None,
        workdir: "str | os.PathLike[str] | Bundle | None",
        progress: Progress | None,
        options: JobOptions,
    ) -> Resource:
        folder = workdir if isinstance(workdir, str | os.PathLike) else None
        name = generated_name(command, folder) if name is None else name
        if options.get("image") is None:
            options["image"] = default_image()
        build = partial(run_manifest, command, name=name, namespace=self._namespace, **options)
        manifest, warnings = build()
        if workdir is not None:
            # Creating the job would tell too, but only after the upload.
            if await self._find(HYPERJOB.key, name):
                raise _taken(name)
            manifest, warnings = build(bundle=await self._upload(workdir, progress))
        for problem in (*warnings, *await self._unknown_secrets(options)):
            warn(problem)
        return await self._create(name, manifest)

    async def _find(self, kind: str, name: str) -> Resource | None:
        with suppress(errors.NotFoundError):
            return await self._hub.get(kind, name, namespace=self._namespace)
        return None

    async def _upload(
        self, workdir: "str | os.PathLike[str] | Bundle", progress: Progress | None
    ) -> str:
        from hyperfed.bundles.packing import Bundle, pack

        with ExitStack() as stack:
            if isinstance(workdir, Bundle):
                bundle = workdir
            else:
                bundle = stack.enter_context(await self._connection.offload(partial(pack, workdir)))
                for path, reason in bundle.left_out:
                    warn(errors.Problem(f"is left out: {reason}", path))
            await self._hub.upload_bundle(bundle, namespace=self._namespace, progress=progress)
            return bundle.digest

    async def _unknown_secrets(self, options: JobOptions) -> list[errors.Problem]:
        """They are no error, since a member cluster may have its own, which the hub can't see."""
        problems = []
        for name in secret_names(options):
            with suppress(errors.ForbiddenError):
                if not await self._find(SECRET.key, name):
                    message = f"the hub has no Secret {name} in the namespace {self._namespace}"
                    hint = "the job starts only if its cluster has one"
                    problems.append(errors.Problem(message, "--secret", hint))
        return problems

    async def _create(self, name: str, manifest: Json) -> Resource:
        mark = uuid.uuid4().hex
        marked = with_entries(manifest, ("metadata", "annotations"), {_SUBMISSION: mark})
        loaded = manifests.Loaded(manifests.load([marked]).documents, [])
        deadline, in_doubt = time.monotonic() + self._timeout, False
        while True:
            try:
                with suppress(errors.ConflictError):
                    return (await self._hub.create(loaded))[0]
                job = await self._find(HYPERJOB.key, name) if in_doubt else None
                if job and job.metadata.annotations.get(_SUBMISSION) == mark:
                    return job
                raise _taken(name)
            except errors.UnavailableError as error:
                in_doubt |= not isinstance(error, UnsentError | errors.RateLimitedError)
                if not in_doubt:
                    raise
                if time.monotonic() > deadline:
                    doubt = f"{HYPERJOB.key}/{name} may or may not have been created"
                    raise errors.UnavailableError(f"{error}; {doubt}") from None
                await self._connection.pause()


def _taken(name: str) -> errors.ConflictError:
    return errors.ConflictError(
        f"{HYPERJOB.key}/{name} exists already, and is left as it is; "
        "choose another name, or delete it first"
    )
