"""Data parallel ranks are engines of their own. They share through their pod's sidecar, or through their peers'."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from harness.engine.nursery import MODELS, answers, complete, engine_options, post_route, prompt
from harness.support import eventually
from kvpool.protocol.notices import STOOD_DOWN, read_notices

pytestmark = pytest.mark.conformance

TEXT = prompt(200, seed=1)
READ_THE_WEIGHTS = "files for the fingerprint"
ROUTES = {"VLLM_SERVER_DEV_MODE": "1"}
# vLLM gives each rank of a machine a NUMA node of its own.
IN_ONE_POD = ROUTES | {"VLLM_CPU_SIM_MULTI_NUMA": "1", "VLLM_CPU_OMP_THREADS_BIND": "auto"}


@pytest.fixture
def two_ports(fleet):
    """vLLM gives its ranks consecutive ones. As in `Ports`, a UDP socket reserves the second."""
    with socket.socket(type=socket.SOCK_DGRAM) as reservation:
        while not reservation.getsockname()[1]:
            first = fleet.free_port()
            with suppress(OSError), socket.create_server(("127.0.0.1", first + 1)):
                reservation.bind(("127.0.0.1", first + 1))
        yield first, first + 1


def status(sidecar):
    return sidecar.get("/v1/status")


def resident(sidecar):
    return sum(each["blocks"] for each in status(sidecar)["classes"].values())


def test_two_ranks_of_a_pod_read_the_weights_once_share_and_reset_together(fleet, engines):
    sidecar = fleet.sidecar()
    server = engines.server("dense", sidecar, env=IN_ONE_POD, data_parallel_size=2, api_server_count=1)
    server.wait_ready()
    eventually(lambda: status(sidecar)["engines"] == 2, 60)

    cold = complete(server.port, TEXT, rank=0)
    eventually(lambda: resident(sidecar) == 6)
    warm = complete(server.port, TEXT, rank=1)

    assert (cold.cached, warm.cached, warm.matches(cold)) == (0, 192, True)
    assert sidecar.get("/v1/stats")["localHits"] == 6
    assert server.log().count(READ_THE_WEIGHTS) == 1

    post_route(server.port, "/sleep?level=1")
    post_route(server.port, "/wake_up")
    assert resident(sidecar) == 6

    post_route(server.port, "/reset_prefix_cache?reset_external=true")
    assert resident(sidecar) == 0

    post_route(server.port, "/collective_rpc", method="reload_weights")
    complete(server.port, TEXT, 2, rank=0)  # a rank's scheduler hears of it in its next step
    assert status(sidecar)["notices"]["stoodDown"].startswith("Data parallel rank 0: The weights were replaced")


def test_ranks_in_two_pods_share_through_their_sidecars(fleet, engines):
    metaserver = fleet.metaserver()
    here, there = fleet.sidecar(), fleet.sidecar()
    options = {"data_parallel_size": 2, "data_parallel_size_local": 1, "data_parallel_address": "127.0.0.1"}
    options["data_parallel_rpc_port"] = fleet.free_port()
    leader = engines.server("dense", here, api_server_count=1, **options)
    engines.server("dense", there, headless=True, data_parallel_start_rank=1, **options)
    leader.wait_ready()
    fleet.wait_ready()
    eventually(lambda: all(status(each)["engines"] == 1 for each in (here, there)), 60)

    def from_the_peer():
        """An engine hears within half a second that its sidecar shares."""
        text = prompt(200, seed=resident(here))
        listed = fleet_blocks() + 6
        cold = complete(leader.port, text, 4, rank=0)
        eventually(lambda: fleet_blocks() == listed)
        warm = complete(leader.port, text, 4, rank=1)
        assert (cold.cached, warm.matches(cold)) == (0, True)
        return warm.cached == 192

    def fleet_blocks():
        return metaserver.get("/v1/redundancy")["blocks"]

    eventually(from_the_peer, 60)
    assert there.get("/v1/stats")["peerHits"] == 6


def test_expert_ranks_in_lock_step_reset_alone_but_retire_together_on_new_weights(fleet, engines, two_ports):
    """This is the shape of the example."""
    sidecar = fleet.sidecar()
    first, second = two_ports
    server = engines.server(
        "gdn",
        sidecar,
        env=IN_ONE_POD,
        prepare=lambda process: process.call("tests.engine.lock_step:install"),
        enable_prefix_caching=True,
        data_parallel_multi_port_external_lb=True,
        data_parallel_size=2,
        data_parallel_size_local=2,
        data_parallel_start_rank=0,
        data_parallel_address="127.0.0.1",
        data_parallel_rpc_port=fleet.free_port(),
        data_parallel_supervisor_port=fleet.free_port(),
        port=first,
    )
    server.port = second
    server.wait_ready()
    eventually(lambda: answers(first) and status(sidecar)["engines"] == 2, 60)
    assert server.log().count(READ_THE_WEIGHTS) == 1

    def ask(port):
        """Empty the rank's own cache first, and wait for the saves."""
        eventually(lambda: post_route(port, "/reset_prefix_cache")["success"])
        answer = complete(port, TEXT, 4)
        eventually(lambda: resident(sidecar) and not status(sidecar)["stats"]["leased"])
        return answer

    # In bfloat16 a prompt that is computed in two pieces gives another output, so compare with vLLM's own hit.
    cold, own_hit, warm = ask(first), complete(first, TEXT, 4), ask(second)
    assert (cold.cached, own_hit.cached > 0) == (0, True)
    assert (warm.cached, warm.matches(own_hit)) == (own_hit.cached, True)

    post_route(second, "/reset_prefix_cache?reset_external=true")
    kept, forgotten = ask(first), ask(second)
    assert (kept.cached, kept.matches(own_hit)) == (warm.cached, True)
    assert (forgotten.cached, forgotten.matches(cold)) == (0, True)

    with ThreadPoolExecutor() as callers:  # the ranks pause together. A CPU keeps its weights.
        list(callers.map(post_route, two_ports, ["/sleep?level=2"] * 2))
        list(callers.map(post_route, two_ports, ["/wake_up"] * 2))
    eventually(lambda: ask(first).cached == warm.cached, 60)  # a load may come before the other rank has compared
    assert server.log().count("the same as before the sleep") == 2

    post_route(second, "/collective_rpc", method="sleep")  # which changes no weight
    ask(second)
    eventually(lambda: status(sidecar)["engines"] == 1)
    assert status(sidecar)["notices"]["stoodDown"].startswith("Data parallel rank 1: ")
    assert ask(first).cached == warm.cached

    post_route(second, "/collective_rpc", method="update_config", args=[{}])  # which may change its experts
    saved = status(sidecar)["stats"]["saved"]
    complete(first, prompt(200, seed=2), 4)
    eventually(lambda: not status(sidecar)["engines"])
    assert status(sidecar)["stats"]["saved"] == saved


def test_expert_ranks_in_two_pods_stand_down_if_they_name_different_models(fleet, engines):
    """The salt is a part of that name, like the weights."""
    sidecars = fleet.sidecar(), fleet.sidecar()
    options = {"data_parallel_size": 2, "data_parallel_size_local": 1, "data_parallel_address": "127.0.0.1"}
    options |= {"data_parallel_rpc_port": fleet.free_port(), "enable_prefix_caching": True}
    options["prepare"] = lambda process: process.call("tests.engine.lock_step:install")
    leader = engines.server("gdn", sidecars[0], api_server_count=1, **options)
    engines.server("gdn", sidecars[1], env={"KVPOOL_SALT": "b"}, headless=True, data_parallel_start_rank=1, **options)
    leader.wait_ready()

    reasons = eventually(lambda: all(each := [status(s)["notices"].get("stoodDown") for s in sidecars]) and each, 60)

    assert all(f"rank {1 - rank} shares its experts" in reason for rank, reason in enumerate(reasons))
    assert complete(leader.port, TEXT, 2).reason == "length"
    assert [status(each)["engines"] for each in sidecars] == [0, 0]


def test_a_server_that_stands_down_names_its_own_ranks_and_another_servers_start_leaves_that(engines, tmp_path):
    socket_path = str(tmp_path / "socket")

    def configure(first_rank, **more):
        process = engines.process(socket_path)
        ranks = {"data_parallel_size": 16, "data_parallel_size_local": 4, "data_parallel_start_rank": first_rank}
        options = engine_options("dense", skip_tokenizer_init=True, data_parallel_address="127.0.0.1", **ranks | more)
        return process, process.call("transfer_config", str(MODELS / "dense"), **options)

    (refused, without_pool), (_, with_pool) = configure(8, worker_extension_cls="trainer.Extension"), configure(12)

    assert (without_pool, with_pool["kv_connector"]) == (None, "KVPoolConnector")
    assert read_notices(socket_path)[STOOD_DOWN].startswith("Data parallel ranks 8 to 11: --worker-extension-cls")
    refused.kill()
    eventually(lambda: not read_notices(socket_path))
