"""The directory's service, with plain calls in place of gRPC."""

from collections import deque

import numpy as np

from kvpool_common.address import Address
from kvpool_common.api.proto import directory_pb2 as pb
from kvpool_common.api.status import MemberStatus
from kvpool_common.auth.token import Token
from kvpool_common.policy import POLICIES
from kvpool_metaserver.service import DirectoryService
from tests.unit.nodes import keys


class Aborted(Exception):
    pass


class Stream:
    """A sidecar's end of `Join`, and the call's context."""

    def __init__(self, service, port, *, host="127.0.0.1", group="gated", takes_over=True, **status):
        self.cancelled, self._requests = False, deque()
        self.answers = service.Join(iter(self._requests.popleft, None), self)
        hello = pb.Hello(address=f"{host}:{port}", group=group, takes_over=takes_over)
        self.first = self.ask(hello=hello, status=MemberStatus(name=f"pod-{port}", **status).model_dump_json())

    def ask(self, **fields):
        self._requests.append(pb.Request(**fields))
        return next(self.answers)

    def save(self, *blocks, number=1):
        return self.ask(report=pb.Report(number=number, saved=keys(*blocks).tobytes()))

    def owners(self, *blocks):
        return np.frombuffer(self.ask(query=keys(*blocks).tobytes()).owner_masks, np.uint64).tolist()

    def invocation_metadata(self):
        return ()

    def send_initial_metadata(self, metadata):
        pass

    def peer(self):
        return "ipv4:127.0.0.1:50000"

    def cancel(self):
        self.cancelled = True

    def abort(self, code, details):
        raise Aborted(code, details)


def service_with(policy="two-class"):
    return DirectoryService(
        policy=POLICIES[policy], owner_threshold=3, token=Token(None), address=Address("127.0.0.1", 1)
    )
