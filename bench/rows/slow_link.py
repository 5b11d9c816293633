"""Real vLLM with a peer behind a link on which fetching takes three times as long as computing."""

import itertools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from bench.results import OURS, Check, Row, interleave, require
from bench.rows.vllm import ask, model_of
from bench.scale import Scale
from harness.engine.nursery import BLOCK, Nursery, prompt
from harness.network import Network
from kvpool_cli.local.fleet import Fleet

_COLD = "cold"
_FAST_LINK = "10gbit"
_SLOWER = 3
_PATIENCE_SECONDS = 120


def measure(scale: Scale) -> Iterator[Row]:
    with ThreadPoolExecutor(1) as thread:  # a network namespace belongs to a thread
        yield from thread.submit(_rows, scale).result()


def _rows(scale: Scale) -> list[Row]:
    name, model, options = model_of(scale)
    title = f"{name}, TTFT of {scale.warm_tokens:,} tokens at a peer whose link takes 3x as long as computing"
    try:
        network = Network()
    except PermissionError:
        return [Row(title, "ms", {}, absent={OURS: "not run: needs root"})]
    with Nursery() as nursery, Fleet() as fleet:
        network.start(fleet.metaserver(start=False), _FAST_LINK)
        theirs, ours = (fleet.sidecar(size=scale.pool_bytes // 2, start=False) for _ in range(2))
        link, _ = (network.start(sidecar, _FAST_LINK) for sidecar in (theirs, ours))
        fleet.wait_ready()
        owner, engine = (nursery.engine(model, sidecar, **options) for sidecar in (theirs, ours))
        for each in (owner, engine):
            each.wait_attached(sharing=True)
        shared, new = (
            prompt(scale.warm_tokens, seed=0),
            (prompt(scale.warm_tokens, seed) for seed in itertools.count(1)),
        )
        expected = ask(owner, shared, 1).tokens
        size = theirs.get("/v1/classes")["blockBytes"] * (len(shared) // BLOCK)
        computing = min(ask(engine, next(new), 1).first_token_ms for _ in range(2)) / 1000
        link.limit(f"{int(8 * size / (_SLOWER * computing))}bit")

        def ask_for_shared() -> Any:
            require(engine.call("reset_prefix_cache"), "vLLM kept its own cache.")
            require(
                ours.request("POST", "/v1/reset", {"Authorization": f"Bearer {network.token}"})[0] == 200,
                "The pool kept it.",
            )
            timing = ask(engine, shared, 1)
            require(timing.tokens == expected, "The answer has changed.")
            return timing

        first = ask_for_shared().first_token_ms
        trials = {
            OURS: lambda: float(ask_for_shared().first_token_ms),
            _COLD: lambda: ask(engine, next(new), 1).first_token_ms,
        }
        samples = interleave(trials, scale.slow_rounds)
        link.limit(_FAST_LINK)
        start = time.monotonic()
        while ask_for_shared().cached < (len(shared) - 1) // BLOCK * BLOCK:
            require(time.monotonic() - start < _PATIENCE_SECONDS, "The engine never fetched again.")
        back = time.monotonic() - start
    unmeasured = {OURS: [first], _COLD: samples[_COLD][:1]}
    return [
        Row(title, "ms", samples, [Check(_COLD, at_most=1.15)]),
        Row("The same, for the first request, which measures the link", "ms", unmeasured, [Check(_COLD)]),
        Row("The same, from a faster link to the next whole hit", "s", {OURS: [back]}, [Check(at_most=30)]),
    ]
