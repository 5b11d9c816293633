"""The directory's service, with plain calls in place of gRPC."""

import numpy as np

from kvpool_common.address import Address
from kvpool_common.api.proto import directory_pb2 as pb
from kvpool_common.api.status import MemberStatus
from kvpool_common.policy import POLICIES
from kvpool_metaserver.service import DirectoryService
from tests.unit.nodes import keys


class Aborted(Exception):
    pass


class Stream:
    """Both ends of `Join`."""

    caller = Address("127.0.0.1", 50000)

    def __init__(self, service, port, *, host="127.0.0.1", group="gated", takes_over=True, merges=True, **status):
        self.service, self.is_open, self.answers, self.refusal = service, True, [], None
        hello = pb.Hello(address=f"{host}:{port}", group=group, takes_over=takes_over, merges_rosters=merges)
        self.first = self.ask(hello=hello, status=MemberStatus(name=f"pod-{port}", **status).model_dump_json())

    def ask(self, **fields):
        self.service.serve([(self, pb.Request(**fields))])
        if self.refusal:
            raise self.refusal
        return self.answers.pop() if self.answers else None

    def save(self, *blocks, number=1):
        return self.ask(report=pb.Report(number=number, saved=keys(*blocks).tobytes()))

    def owners(self, *blocks):
        return np.frombuffer(self.ask(query=keys(*blocks).tobytes()).owner_masks, np.uint64).tolist()

    def close(self):
        self.service.serve([(self, None)])

    def answer(self, answer):
        self.answers.append(answer)

    def end(self, code, details):
        self.is_open, self.refusal = False, Aborted(code, details)

    def hang_up(self):
        self.is_open = False


def service_with(policy="two-class", *, clock=lambda: 0):
    return DirectoryService(policy=POLICIES[policy], owner_threshold=3, clock=clock)
