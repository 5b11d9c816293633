"""Nobody without the token gets anything from a pool's ports, although the network lets everyone reach them."""

import json
from pathlib import Path

from harness.cluster import light
from harness.cluster.kube import is_ready, until
from harness.cluster.release import IMAGE
from kvpool_sidecar.transport.ports import connections
from tests import stranger

NOTHING = bytes(16).hex()
RESTRICTED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}

# Run in the sidecar, with its token: all that a stranger would need to know. Slot 0 is the first to be filled.
TELL_LEASE = """
import grpc, sys
from kvpool_common.api.proto.peer_pb2 import LeaseRequest
from kvpool_common.api.proto.peer_pb2_grpc import PeerStub
token = [("authorization", "Bearer " + open("/kvpool/token/token").read().strip())]
lease = PeerStub(grpc.insecure_channel(sys.argv[1])).Lease(LeaseRequest(block_bytes=64 << 10), metadata=token)
print(lease.agent_metadata.hex(), lease.slot_zero)
"""

TRY_PORTS = """
import grpc, http.client, json, socket, sys
from contextlib import suppress
from kvpool_common.api.proto.peer_pb2 import LeaseRequest
from kvpool_common.api.proto.peer_pb2_grpc import PeerStub
host, answers = sys.argv[1], {}
admin = http.client.HTTPConnection(host, 7470)
admin.request("POST", "/v1/reset")
answers[7470] = admin.getresponse().status
try:
    PeerStub(grpc.insecure_channel(sys.argv[2])).Lease(LeaseRequest())
except grpc.RpcError as error:
    answers[7471] = error.code().name
for port in range(7472, 7480):
    with suppress(ConnectionRefusedError), socket.create_connection((host, port), 30) as connection:
        answers[port] = ""
        with suppress(ConnectionResetError):
            answers[port] = connection.recv(100).hex()  # the gate hangs up on a silent caller, and UCX would not
print(json.dumps(list(answers.values())))
"""


def bystander(name):
    return {"name": name, "image": IMAGE, "command": ["sleep", "infinity"], "securityContext": RESTRICTED}


def outsider(**spec):
    pod = light.pod("outsider", bystander("shell"), **spec)
    return pod | {"metadata": {"name": "outsider"}}


def member(name, pool="chat"):
    return light.pod(name, light.engine(securityContext=RESTRICTED), bystander("shell"), pool=pool)


def python(space, pod, container, program, *arguments):
    until(lambda: is_ready(space.get("pods", pod)))
    return space.kubectl("exec", pod, "-c", container, "--", "python", "-c", program, *arguments).stdout.strip()


def test_an_unlabelled_pod_a_second_container_and_the_nodes_network_get_nothing_from_any_port(new_space):
    space, on_the_node = new_space(**{"pod-security.kubernetes.io/enforce": "restricted"}), new_space()
    opened = light.pool("opened", sidecar={"env": [{"name": "KVPOOL_OPEN_NIXL", "value": "true"}]})
    space.create(light.pool(), opened, member("a"), member("b"), member("open", "opened"), outsider())
    on_the_node.create(outsider(hostNetwork=True))
    space.wait_sharing("a", "b")
    space.wait_sharing("open", pool="opened")
    light.expect_sharing(space, "a", "b", "secret")
    light.save(space, "open", "secret")
    address = space.members()["a"]["address"]
    lease = python(space, "a", "kvpool", TELL_LEASE, address).split()
    open_lease = python(space, "open", "kvpool", TELL_LEASE, space.members("opened")["open"]["address"]).split()
    host = space.get("pods", "a")["status"]["podIP"]
    family = f"UCX_TCP_AF_PRIO={'inet6' if ':' in host else 'inet'}"

    def read(where, pod, lease):
        program = Path(stranger.__file__).read_text()
        return python(where, pod, "shell", program, *lease, family, "UCX_TCP_BRIDGE_ENABLE=y")

    for where, pod in ((space, "outsider"), (space, "a"), (on_the_node, "outsider")):
        assert read(where, pod, open_lease) != NOTHING
        assert read(where, pod, lease) == NOTHING
        answers = json.loads(python(where, pod, "shell", TRY_PORTS, host, address))
        assert answers == [401, "UNAUTHENTICATED", *[""] * (1 + connections())]

    light.expect_sharing(space, "b", "a", "afterwards")
