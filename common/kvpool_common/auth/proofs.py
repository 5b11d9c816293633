"""How the two ends of a gRPC call prove that they have the token, without sending it.

While a daemon is down, another container of its pod or a neighbour on the host's network can listen on its port. That
one must learn nothing there and be believed in nothing. So each call has a nonce, and all of its proofs cover it. The
first is over the nonce alone, and lets a server turn a stranger away before it waits for a message. Since that one
could be replayed, each service adds proofs of its own.

A server also takes the token itself, as a bearer token: so do people with a gRPC tool, and sidecars of 0.1.0.
"""

import hmac
import secrets
from collections.abc import Mapping

from kvpool_common.auth.token import check_bearer, prove

Headers = Mapping[str, str | bytes]

PROOF, CHALLENGE = "kvpool-proof", "kvpool-challenge"
_NONCE, _NONCE_PROOF = "kvpool-nonce", "kvpool-nonce-proof"


def new_nonce() -> str:
    return secrets.token_hex(16)


class Proofs:
    """Those of one call."""

    def __init__(self, token: str, nonce: str) -> None:
        self.token, self._nonce = token, nonce

    @classmethod
    def of_caller(cls, headers: Headers, token: str) -> "Proofs":
        return cls(token, str(headers.get(_NONCE, "")))

    def opening(self) -> tuple[tuple[str, str], ...]:
        return (_NONCE, self._nonce), (_NONCE_PROOF, self.over())

    def over(self, *parts: bytes) -> str:
        return prove(self.token, b"call", self._nonce.encode(), *parts).hex()

    def matches(self, offered: str | bytes | None, *parts: bytes) -> bool:
        return hmac.compare_digest(str(offered).encode(), self.over(*parts).encode())


def check_opening(headers: Headers, token: str) -> None:
    """Raises NotAllowed."""
    if not Proofs.of_caller(headers, token).matches(headers.get(_NONCE_PROOF)):
        require_bearer(headers, token)


def require_bearer(headers: Headers, token: str) -> None:
    check_bearer(headers.get("authorization"), token)
