"""Lease this pool's blocks to peers, which then READ them through the transport.

A lease is for one start of the agent, and its id begins with that agent's name. With another agent now, a READ may have
reached whichever process took over the old one's port, so `Release` says that such a lease did not hold.
"""

import time
import uuid
from collections.abc import Callable
from contextlib import nullcontext, suppress

import grpc

from kvpool.protocol import deadlines
from kvpool.protocol.keys import unpack_distinct_keys
from kvpool_common.address import Address
from kvpool_common.api.proto import peer_pb2 as pb
from kvpool_common.api.proto.peer_pb2_grpc import PeerServicer
from kvpool_common.auth.token import Token
from kvpool_sidecar.cache.leases import Holder, HolderKind, TooManyLeases
from kvpool_sidecar.counters import Stat, StatCounters
from kvpool_sidecar.disk.source import DiskSource
from kvpool_sidecar.local_pool import LocalPool, StalePool
from kvpool_sidecar.peers.auth import CheckedCall
from kvpool_sidecar.transport.base import LocalAgent, Transport

MAX_CALLS = 64

_DRAIN_POLL_SECONDS = 0.02


class PeerService(PeerServicer):
    def __init__(
        self,
        pool: LocalPool,
        transport: Transport,
        counters: StatCounters,
        *,
        token: Token,
        address: Address,
        take_over: Callable[[pb.TakeOverRequest], pb.TakeOverAnswer],
        disk: DiskSource | None,
    ) -> None:
        self._disk = disk
        self._pool, self._transport, self._counters = pool, transport, counters
        self._token, self._address, self._take_over = token, address, take_over
        self._draining = False

    def Lease(self, request: pb.LeaseRequest, context: grpc.ServicerContext) -> pb.LeaseAnswer:
        call = CheckedCall(request, context, self._token, served_on=self._address)
        try:
            return call.signed(self.lease(request, call.token))
        except TooManyLeases as error:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        except ValueError as error:
            self._counters.add(Stat.PEER_PROTOCOL_ERRORS)
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    def Release(self, request: pb.ReleaseRequest, context: grpc.ServicerContext) -> pb.ReleaseAnswer:
        call = CheckedCall(request, context, self._token, served_on=self._address)
        return call.signed(pb.ReleaseAnswer(held=self.release(request.lease, call.token)))

    def TakeOver(self, request: pb.TakeOverRequest, context: grpc.ServicerContext) -> pb.TakeOverAnswer:
        call = CheckedCall(request, context, self._token, served_on=self._address)
        try:
            return call.signed(self._take_over(request))
        except ValueError as error:
            self._counters.add(Stat.PEER_PROTOCOL_ERRORS)
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    def lease(self, request: pb.LeaseRequest, token: str) -> pb.LeaseAnswer:
        """For a caller that has proved `token`."""
        agent, header = self._agent_for(token), self._pool.header
        if agent is None or self._draining:
            return pb.LeaseAnswer()
        if not request.refresh:
            agent.expect_reader(request.agent, request.agent_ports)
        keys = unpack_distinct_keys(request.keys)
        if header is None or header.block_bytes != request.block_bytes:
            return pb.LeaseAnswer()
        disk = self._disk if request.from_disk else None
        if disk and request.refresh:
            disk.refresh(keys)
            return pb.LeaseAnswer()
        holder, lease = Holder(header.pool_id, HolderKind.PEERS, agent.name), f"{agent.name}/{uuid.uuid4().hex}"
        try:
            with disk.in_memory(keys, header) if disk else nullcontext():
                leased = self._pool.read(holder, lease, keys, expires=time.monotonic() + deadlines.PEER_LEASE)
            if request.refresh:
                self._pool.release(holder, lease)
                return pb.LeaseAnswer()
        except StalePool:
            return pb.LeaseAnswer()
        return pb.LeaseAnswer(
            lease=lease,
            slots=leased.slots.tobytes(),
            slot_zero=agent.pool_address + header.data_offset,
            agent=agent.name,
            agent_metadata=agent.metadata,
            agent_ports=map(str, agent.ports()),
        )

    def release(self, lease: str, token: str) -> bool:
        """Return whether the lease held throughout. One on an earlier carving is unknown to the present one."""
        header, agent_name = self._pool.header, lease.partition("/")[0]
        if header is None:
            return False
        holder = Holder(header.pool_id, HolderKind.PEERS, agent_name)
        try:
            held = self._pool.release(holder, lease, used=not self._pool.leaving)  # a hand-over is no hit
        except StalePool:
            return False
        agent = self._agent_for(token)
        return held and agent is not None and agent.name == agent_name

    def end_stale_leases(self) -> None:
        """Those of an agent that is gone, as after a change of the token, can no longer hold."""
        holders = self._holders()  # listed first, so that none is for an agent later than the one below
        agent = self._transport.agent
        for holder in holders:
            if agent is None or holder.name != agent.name:
                with suppress(StalePool):
                    self._pool.release_all(holder)

    def drain(self, seconds: float) -> None:
        """Refuse new leases, and wait for running reads to end."""
        self._draining = True
        deadline = time.monotonic() + seconds
        while self._holders() and time.monotonic() < deadline:
            time.sleep(_DRAIN_POLL_SECONDS)

    def _holders(self) -> list[Holder]:
        return [holder for holder in self._pool.readers() if holder.kind is HolderKind.PEERS]

    def _agent_for(self, token: str) -> LocalAgent | None:
        agent = self._transport.agent
        return agent if agent and agent.token == token else None
