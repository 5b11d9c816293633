"""The proofs on a call between sidecars: one over the request, and one over the request and its answer."""

from typing import TypeVar

import grpc
from google.protobuf.message import Message

from kvpool_common.address import Address
from kvpool_common.auth.proofs import PROOF, Proofs, new_nonce, require_bearer
from kvpool_common.auth.token import NO_TOKEN, NotAllowed, Token

Request = TypeVar("Request", bound=Message)
Answer = TypeVar("Answer", bound=Message)


def call(
    method: "grpc.UnaryUnaryMultiCallable[Request, Answer]", request: Request, token: str, *, timeout: float
) -> Answer:
    """Raises NotAllowed if the answer does not come from a holder of the token."""
    proofs = Proofs(token, new_nonce())
    metadata = (*proofs.opening(), (PROOF, proofs.over(*_parts(request))))
    answer, ended = method.with_call(request, timeout=timeout, metadata=metadata)
    offered = dict(ended.trailing_metadata()).get(PROOF)
    if token != NO_TOKEN and not proofs.matches(offered, *_parts(request, answer)):
        raise NotAllowed("its answer does not prove that it has the pool's token")
    return answer


class CheckedCall:
    """A call that has proved the token, or shown it as a bearer token. Any other is aborted."""

    def __init__(self, request: Message, context: grpc.ServicerContext, token: Token, *, served_on: Address) -> None:
        self._request, self._context = request, context
        headers = dict(context.invocation_metadata())
        try:
            self.token = token.required(served_on)
            self._proofs = Proofs.of_caller(headers, self.token)
            if not self._proofs.matches(headers.get(PROOF), *_parts(request)):
                require_bearer(headers, self.token)
        except NotAllowed as error:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, str(error))

    def signed(self, answer: Answer) -> Answer:
        self._context.set_trailing_metadata(((PROOF, self._proofs.over(*_parts(self._request, answer))),))
        return answer


def _parts(*messages: Message) -> list[bytes]:
    return [part for each in messages for part in (each.DESCRIPTOR.name.encode(), each.SerializeToString())]
