"""Lease this pool's blocks to peers, which then READ them by NIXL."""

import time
import uuid

import grpc

from kvpool.protocol import deadlines
from kvpool.protocol.keys import unpack_distinct_keys
from kvpool_common.address import Address
from kvpool_common.api.proto import peer_pb2 as pb
from kvpool_common.api.proto.peer_pb2_grpc import PeerServicer
from kvpool_common.auth.token import Token
from kvpool_sidecar.cache.leases import TooManyLeases
from kvpool_sidecar.local_pool import LocalPool
from kvpool_sidecar.peers.auth import CheckedCall
from kvpool_sidecar.transport.nixl import RunningAgent, Transport

MAX_CALLS = 64


class PeerService(PeerServicer):
    def __init__(self, store: LocalPool, transport: Transport, token: Token, address: Address) -> None:
        self._store, self._transport, self._token, self._address = store, transport, token, address
        self._leasing_for: RunningAgent | None = None
        self._draining = False

    def Lease(self, request: pb.LeaseRequest, context: grpc.ServicerContext) -> pb.LeaseAnswer:
        call = CheckedCall(request, context, self._token, served_on=self._address)
        try:
            return call.signed(self._lease(request, call.token))
        except TooManyLeases as error:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        except ValueError as error:
            self._store.tallies.protocol_errors["peer"] += 1
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    def Release(self, request: pb.ReleaseRequest, context: grpc.ServicerContext) -> pb.ReleaseAnswer:
        call = CheckedCall(request, context, self._token, served_on=self._address)
        with self._store.lock:
            held = self._store.leases is not None and self._store.leases.release(self, request.lease, served=True)
        # With another agent now, the READ may have reached whichever process took over the old one's port.
        agent = self._agent_for(call.token)
        held = held and agent is not None and request.lease.startswith(f"{agent.name}/")
        return call.signed(pb.ReleaseAnswer(held=held))

    def end_stale_leases(self) -> None:
        """Those of an agent that is gone, as after a change of the token, can no longer hold."""
        agent = self._transport.agent
        with self._store.lock:
            self._follow(agent)

    def drain(self, seconds: float) -> None:
        """Refuse new leases, and wait for running reads to end."""
        self._draining = True
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with self._store.lock:
                if self._store.leases is None or not self._store.leases.is_reading(self):
                    return
            time.sleep(0.02)

    def _lease(self, request: pb.LeaseRequest, token: str) -> pb.LeaseAnswer:
        agent = self._agent_for(token)
        if agent is None or self._draining:
            return pb.LeaseAnswer()
        if agent.gate:
            agent.gate.expect_reader(request.agent, [Address.parse(port) for port in request.agent_ports])
        lease = f"{agent.name}/{uuid.uuid4().hex}"
        keys = unpack_distinct_keys(request.keys)
        with self._store.lock:
            leases, header = self._store.leases, self._store.file.header
            if leases is None or header.block_bytes != request.block_bytes:
                return pb.LeaseAnswer()
            self._follow(agent)
            slots = leases.read(self, lease, keys, expires=time.monotonic() + deadlines.PEER_LEASE)
        return pb.LeaseAnswer(
            lease=lease,
            slots=slots.tobytes(),
            slot_zero=agent.started.pool_address + header.data_offset,
            agent=agent.name,
            agent_metadata=agent.started.metadata,
            agent_ports=map(str, agent.ports()),
        )

    def _agent_for(self, token: str) -> RunningAgent | None:
        agent = self._transport.agent
        return agent if agent and agent.token == token else None

    def _follow(self, agent: RunningAgent | None) -> None:
        """Under the store's lock."""
        if agent is not self._leasing_for and self._store.leases:
            self._store.leases.release_all(self)
        self._leasing_for = agent
