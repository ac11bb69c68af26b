"""Streams a backup of one revision of the store to a client."""

from hyperfed.v1 import backup_pb2 as pb
from hyperfed.v1 import backup_pb2_grpc as pb_grpc
from hyperfed_services.maintenance.archive import SECTIONS, Packer
from hyperfed_services.rpc import Context
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.store import format as fmt
from hyperfed_services.store.cipher import Cipher
from hyperfed_services.store.etcd import Etcd
from hyperfed_services.store.staging import snapshot


class Backups(pb_grpc.BackupServiceServicer):
    def __init__(self, etcd: Etcd, cipher: Cipher, clock: Clock) -> None:
        self._clock = clock
        self._etcd, self._cipher = etcd, cipher

    async def Backup(  # type: ignore[override]  # grpc.aio also takes writes to the context
        self, request: pb.BackupRequest, context: Context
    ) -> None:
        self._etcd.being_read.append(revision := await self._etcd.revision())
        try:
            await self._send(revision, context)
        finally:
            self._etcd.being_read.remove(revision)

    async def _send(self, revision: int, context: Context) -> None:
        packer = Packer(self._cipher)
        await context.write(pb.BackupResponse(chunk=packer.header(revision, self._clock.now())))
        for section in SECTIONS:
            async for entries in snapshot(self._etcd, fmt.key(section, ""), revision):
                for entry in entries:
                    if part := packer.record(entry.key, entry.value or b""):
                        await context.write(pb.BackupResponse(chunk=part))
        await context.write(pb.BackupResponse(chunk=packer.trailer()))
