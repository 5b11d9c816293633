"""A live sidecar, and a stand-in metaserver whose answers are wrong or missing."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import kvpool
from harness.support import eventually, hashes_of, metric
from kvpool_common.address import Address
from kvpool_common.api.proto import directory_pb2, directory_pb2_grpc


class Metaserver(directory_pb2_grpc.DirectoryServicer):
    def __init__(self):
        self.missing_counts, self.answering, self.holding = 0, threading.Event(), threading.Event()
        self.answering.set()

    def Join(self, request_iterator, context):
        context.send_initial_metadata(())  # a sidecar waits for the challenge
        for request in request_iterator:
            if not self.answering.is_set():
                self.holding.set()
                self.answering.wait(60)
            count = max(0, len(request.report.saved) // 16 - self.missing_counts)
            yield directory_pb2.Answer(owner_counts=(9).to_bytes(2, "little") * count)


@pytest.fixture
def running(fleet):
    metaserver, address = Metaserver(), Address("127.0.0.1", fleet.free_port())
    server = grpc.server(ThreadPoolExecutor(8))
    server.add_insecure_port(str(address))
    directory_pb2_grpc.add_DirectoryServicer_to_server(metaserver, server)
    server.start()
    sidecar = fleet.sidecar("--metaserver", f"127.0.0.1:{fleet.free_port()},{address}", size="1Mi")
    fleet.wait_ready()
    with kvpool.connect(sidecar.socket, fingerprint="model", block_bytes=16) as pool:
        eventually(pool._session.sync_directory)
        yield metaserver, sidecar, pool
    metaserver.answering.set()
    server.stop(0).wait()


def test_owner_counts_are_hints_that_no_save_or_local_hit_waits_for(running):
    metaserver, sidecar, pool = running

    def save(name):
        assert pool.save(hashes_of(name, 3), bytes(48)) == 3
        eventually(pool._session.sync_directory)
        return sidecar.get("/v1/classes")["classes"]["reclaimable"]["blocks"]

    assert save("aligned") == 3
    for metaserver.missing_counts in (1, 3):
        assert save(f"short of {metaserver.missing_counts}") == 3
    assert metric(sidecar, 'kvpool_protocol_errors_total{from="metaserver"}') == 2
    assert "2 owner counts came for 3 saved blocks" in sidecar.log()

    metaserver.answering.clear()
    assert metaserver.holding.wait(30)
    assert pool.save(hashes_of("unanswered", 3), bytes(48)) == pool.load(hashes_of("unanswered", 3), bytearray(48)) == 3
