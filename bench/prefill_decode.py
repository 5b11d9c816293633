"""`make bench-prefill-decode`: `lru` against `two-class` on four real vLLM servers, in pools that have to evict."""

import argparse
import json
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from harness.engine.deployment import Deployment
from harness.engine.nursery import BLOCK, Nursery, post_completion, prompt
from harness.support import eventually

POLICIES = ("lru", "two-class")
CLIENTS, CHATS, TURNS = 3, 12, 4  # an even number of clients would keep each chat on one pair of engines
NEW_TOKENS, ANSWER_TOKENS = 4 * BLOCK, 8
BLOCKS_PER_POD = 96


def chat(port: int, number: int) -> list[float]:
    """Return each turn's time to its first token."""
    tokens: list[int] = []
    waits: list[float] = []
    for turn in range(TURNS):
        tokens += prompt(NEW_TOKENS, seed=number * TURNS + turn)
        answer: list[int] = []
        start = time.monotonic()
        with post_completion(port, tokens, ANSWER_TOKENS, stream=True) as events:
            for event in filter(lambda line: line.startswith(b"data: {"), events):
                if not answer:
                    waits.append(time.monotonic() - start)
                answer += json.loads(event.removeprefix(b"data: "))["choices"][0]["token_ids"]
        assert len(answer) == ANSWER_TOKENS
        tokens += answer
    return waits


def counters(pods: Deployment) -> dict[str, int]:
    evicted = sum(each["evicted"] for status in pods.statuses() for each in status["classes"].values())
    return {"Evicted blocks": evicted, "Missed blocks": pods.total("misses"), "Peer hits": pods.total("peerHits")}


def run(pods: Deployment, policy: str) -> dict[str, float]:
    """Play every chat on empty pools, and return the figures by their titles."""
    pods.begin(policy)
    before, start = counters(pods), time.monotonic()
    with ThreadPoolExecutor(CLIENTS) as clients:
        waits = [wait for turns in clients.map(lambda number: chat(pods.port, number), range(CHATS)) for wait in turns]
    seconds = time.monotonic() - start
    eventually(lambda: not pods.total("leased") and pods.listed())
    return {
        "Final redundancy": pods.metaserver.get("/v1/redundancy")["average"],
        "Requests per second": len(waits) / seconds,
        "Mean TTFT, ms": 1000 * statistics.mean(waits),
    } | {name: count - before[name] for name, count in counters(pods).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="of each policy (default: 5)")
    runs = parser.parse_args().runs
    results: dict[str, list[dict[str, float]]] = {policy: [] for policy in POLICIES}
    with Nursery() as nursery, Deployment() as pods:
        pods.start(nursery, blocks_per_pod=BLOCKS_PER_POD)
        with ThreadPoolExecutor(CLIENTS) as clients:  # NIXL's first handshakes are slow
            list(clients.map(lambda number: chat(pods.port, number), range(CLIENTS)))
        for number in range(runs):
            for policy in POLICIES[:: -1 if number % 2 else 1]:
                results[policy].append(run(pods, policy))
    print(f"Median (least to most) of {runs} runs; {os.cpu_count()} cores at load {os.getloadavg()[1]:.1f}\n")
    print("| |", " | ".join(f"`{policy}`" for policy in POLICIES), "|\n|---|---|---|")
    for row in results[POLICIES[0]][0]:
        columns = ([each[row] for each in results[policy]] for policy in POLICIES)
        cells = (f"{statistics.median(v):.4g} ({min(v):.4g} to {max(v):.4g})" for v in columns)
        print(f"| {row} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
