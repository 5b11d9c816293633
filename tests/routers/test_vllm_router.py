"""Chats behind vllm-router, on real servers whose own cache is too small for them."""

import json
import random
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from harness.engine.nursery import BLOCK, prompt
from harness.routers.real import running
from harness.routers.subscriber import events_config
from harness.support import eventually
from kvpool_cli.local.fleet import Fleet

PODS, CHATS, TURNS, AT_ONCE = 3, 18, 5, 3
# The router weighs the tokens left to compute against a pod's load, so it moves a chat whose history is short.
HISTORY, MESSAGE, ANSWER = 60 * BLOCK, 24, 16
DEVICE_BLOCKS = 140  # a chat ends with 66


def test_later_turns_go_to_the_pod_whose_pool_has_the_chat(engines):
    shares = {}
    for announce in (True, False):
        with Fleet() as fleet:
            shares[announce] = local_share(fleet, engines, announce=announce)
            engines.kill_since(0)

    assert shares[True] >= 0.9
    assert shares[False] < 0.7, "the chats must not fit the engines' own caches"


def local_share(fleet, engines, *, announce):
    """Without `announce`, the engines send vLLM's own events alone."""

    def silence(process):
        process.call("tests.engine.event_probes:announce_nothing")

    fleet.metaserver()
    sidecars, ports = [fleet.sidecar(size="256Mi") for _ in range(PODS)], [fleet.free_port() for _ in range(PODS)]
    options = {"kv_cache_memory_bytes": DEVICE_BLOCKS << 17, "max_model_len": 2304, "fingerprint_mode": "custom"}
    servers = [
        engines.server(
            "dense",
            sidecar,
            prepare=None if announce else silence,
            kv_events_config=events_config(f"tcp://*:{port}"),
            fingerprint_value=sidecar.name,  # which each answer then has
            **options,
        )
        for sidecar, port in zip(sidecars, ports, strict=True)
    ]
    for server in servers:
        server.wait_ready()
    fleet.wait_ready()
    eventually(lambda: all(sidecar.get("/v1/status")["engines"] for sidecar in sidecars), 60)
    urls, port = [f"http://127.0.0.1:{server.port}" for server in servers], fleet.free_port()
    flags = [
        "--policy=kv_aware",
        "--kv-penalty-host=0.95",
        f"--kv-event-block-size={BLOCK}",
        "--kv-event-model=m",
        "--worker-urls",
        *urls,
    ]
    flags += [f"--kv-event-source={url}=tcp://127.0.0.1:{each}" for url, each in zip(urls, ports, strict=True)]
    with running(port, "vllm_router.launch_router", f"--prometheus-port={fleet.free_port()}", *flags):
        chats = play(port)

    local = sum(chat.local_hits for chat in chats)
    fetched = sum(sidecar.get("/v1/stats")["peerHits"] for sidecar in sidecars)
    pods = Counter(chat.pod for chat in chats)
    print(f"Pool events {'on' if announce else 'off'}: {local} of {CHATS * (TURNS - 1)} later turns hit locally.")
    print(f"  {fetched} blocks were fetched. Chats by their last pod: {sorted(pods.values())}")
    assert len(pods) == PODS, "one pod for all would be no routing"
    return local / (CHATS * (TURNS - 1))


def play(port):
    chance, chats = random.Random(1), [Chat(port, seed) for seed in range(1, CHATS + 1)]
    with ThreadPoolExecutor(AT_ONCE) as users:
        for _ in range(TURNS):
            time.sleep(1)  # a user reads the answer, and the events may take this long
            list(users.map(Chat.take_turn, chance.sample(chats, CHATS)))
    return chats


class Chat:
    def __init__(self, port, seed):
        self.pod, self.local_hits = None, 0
        self._port, self._seed, self._text = port, seed, prompt(BLOCK, seed=0) + prompt(HISTORY - BLOCK, seed)

    def take_turn(self):
        """Only the pod of the previous turn has all of the chat, so any other must fetch or compute some."""
        computed = len(self._text) // BLOCK * BLOCK
        self._text += prompt(ANSWER + MESSAGE, seed=(self._seed << 16) + len(self._text))
        # Asking for the answer's token ids, or for any field that the router does not know, would turn its credit off.
        body = {"model": "m", "prompt": self._text, "max_tokens": ANSWER, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        url, headers = f"http://127.0.0.1:{self._port}/v1/completions", {"Content-Type": "application/json"}
        with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as response:
            *_, reply = (json.loads(line.removeprefix(b"data:")) for line in response if b"{" in line)
        cached = (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        self.local_hits += reply["system_fingerprint"] == self.pod and cached >= computed
        self.pod = reply["system_fingerprint"]
