"""Two daemons prove to each other, on a new connection, that they have the token. It does not cross the wire.

    caller   -> its nonce, and a proof over that nonce
    listener -> its nonce, and a proof over both
    caller   -> a proof over both

The caller speaks first, so a stranger is sent nothing. Every proof covers the name of the listener's agent, which is
new at each start. So whoever takes over a dead agent's port cannot pass the handshake on to a living one.
Each side reads exactly its messages, since what follows them is the agent's.
"""

import asyncio
import hmac
import secrets
import socket
from typing import NamedTuple

from kvpool_common.address import Address
from kvpool_common.auth.token import NO_TOKEN, PROOF_BYTES, check_user, prove

NONCE_BYTES = 16


class HandshakeRefused(ConnectionRefusedError):
    """The other end did not prove that it has the token."""


class Secret(NamedTuple):
    token: str
    agent: str  # the listener's

    def proof(self, step: bytes, nonces: bytes) -> bytes:
        return prove(self.token, b"gate", step, self.agent.encode(), nonces)


async def knock(connection: socket.socket, secret: Secret) -> bytes:
    """Have the listener prove itself, and return the nonces. Its agent learns nothing of a call that ends here."""
    ours = secrets.token_bytes(NONCE_BYTES)
    await _send(connection, ours + secret.proof(b"knock", ours))
    nonces = ours + await _receive(connection, NONCE_BYTES)
    await _expect(connection, secret.proof(b"answer", nonces))
    _check_other_end(connection, secret)
    return nonces


async def enter(connection: socket.socket, secret: Secret) -> None:
    await _send(connection, secret.proof(b"enter", await knock(connection, secret)))


async def admit(connection: socket.socket, secret: Secret) -> None:
    theirs = await _receive(connection, NONCE_BYTES)
    await _expect(connection, secret.proof(b"knock", theirs))
    _check_other_end(connection, secret)
    ours = secrets.token_bytes(NONCE_BYTES)
    await _send(connection, ours + secret.proof(b"answer", theirs + ours))
    await _expect(connection, secret.proof(b"enter", theirs + ours))


def _check_other_end(connection: socket.socket, secret: Secret) -> None:
    if secret.token == NO_TOKEN:  # anyone can make its proofs
        check_user(Address(*connection.getpeername()[:2]), Address(*connection.getsockname()[:2]))


async def _expect(connection: socket.socket, proof: bytes) -> None:
    if not hmac.compare_digest(await _receive(connection, PROOF_BYTES), proof):
        raise HandshakeRefused("it does not have the pool's token")


async def _send(connection: socket.socket, message: bytes) -> None:
    await asyncio.get_running_loop().sock_sendall(connection, message)


async def _receive(connection: socket.socket, length: int) -> bytes:
    message = b""
    while len(message) < length:
        if not (data := await asyncio.get_running_loop().sock_recv(connection, length - len(message))):
            raise HandshakeRefused("it closed the connection")
        message += data
    return message
