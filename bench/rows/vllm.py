"""Real vLLM on the CPU, with the connector that a pod gets, one request at a time.

The engine core runs in the caller's process. There the connector supplies the rest of 1 ms after an empty step, which
`vllm serve` takes by itself. Answers are compared with those of an engine without kvpool.
"""

import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from bench.results import OURS, Check, Row, in_turns, interleave, require
from bench.scale import Scale
from harness.engine.nursery import BLOCK, RIG, Nursery, prompt
from harness.routers.subscriber import Subscriber, events_config
from kvpool_cli.local.fleet import Fleet
from kvpool_cli.local.processes import SidecarProcess

_OFF, _OWN_CACHE, _PEER, _NO_EVENTS = "off", "vLLM's own cache", "peer", "without events"
_COLD_TURNS_PER_ROUND = 3  # their target is narrower than the scatter of single requests
_DECODED_TOKENS = 10  # a cold prompt ends just short of a block, so decoding completes one, and saves it


class Timing(NamedTuple):
    first_token_ms: float
    tokens_per_second: float
    cached: int
    tokens: list[int]


def measure(scale: Scale) -> Iterator[Row]:
    with Nursery() as nursery, Fleet() as fleet:
        fleet.metaserver()
        sidecars = [fleet.sidecar(size=scale.pool_bytes // 2) for _ in range(2)]
        fleet.wait_ready()
        name, model, options = model_of(scale)
        engines = [nursery.engine(model, sidecar, wait=False, **options) for sidecar in (None, *sidecars)]
        for engine in engines:
            engine.end()
        off, here, there = engines
        here.wait_attached(sharing=True)
        there.wait_attached(sharing=True)
        yield from _cold(name, {OURS: here, _OFF: off}, scale)
        yield from _warm(name, off, here, there, sidecars[1], scale)


def measure_with_events(scale: Scale) -> Iterator[Row]:
    """Both engines have kvpool. The one with --kv-events-config also pays for vLLM's own events."""
    with Nursery() as nursery, Fleet() as fleet, Subscriber(fleet.free_port()) as events:
        name, model, options = model_of(scale)
        configs = {OURS: events_config(events.endpoint), _NO_EVENTS: None}
        engines = {
            each: nursery.engine(model, fleet.sidecar(size=scale.pool_bytes // 2), kv_events_config=config, **options)
            for each, config in configs.items()
        }
        for engine in engines.values():
            engine.wait_attached()
        yield from _cold(f"{name} with KV events", engines, scale)
        time.sleep(1)
        require(events.router.blocks() >= scale.rounds, "The pool's blocks were not announced.")


def model_of(scale: Scale) -> tuple[str, str, dict[str, int]]:
    """Return its name in the rows, its folder, and the engines' options."""
    folder = _folder_of(scale.model) if "/" in scale.model else scale.model
    options = {"max_model_len": scale.warm_tokens + 2 * BLOCK, "kv_cache_memory_bytes": scale.pool_bytes // 4}
    return f"vLLM, {Path(scale.model).name.removesuffix('-Instruct')}", folder, options


def _cold(name: str, engines: dict[str, Any], scale: Scale) -> Iterator[Row]:
    (other,) = engines.keys() - {OURS}
    timings: dict[str, list[Timing]] = {each: [] for each in engines}
    for turn in range(_COLD_TURNS_PER_ROUND * scale.rounds + 1):
        for each in in_turns(list(engines), turn):
            timings[each].append(ask(engines[each], prompt(scale.cold_tokens, seed=turn), _DECODED_TOKENS))
        on, off = timings[OURS][-1], timings[other][-1]
        require(on.tokens == off.tokens and not on.cached, "A cold prompt was not cold, or kvpool changed its answer.")
    waits = {each: [timing.first_token_ms for timing in taken[1:]] for each, taken in timings.items()}
    rates = {each: [timing.tokens_per_second for timing in taken[1:]] for each, taken in timings.items()}
    yield Row(f"{name}, TTFT of {scale.cold_tokens} cold tokens", "ms", waits, [Check(other, at_most=1.03)])
    yield Row(f"{name}, decode rate", "tokens/s", rates, [Check(other, at_least=0.97)])


def _warm(name: str, off: Any, here: Any, there: Any, its_sidecar: SidecarProcess, scale: Scale) -> Iterator[Row]:
    tokens = prompt(scale.warm_tokens, seed=_COLD_TURNS_PER_ROUND * scale.rounds + 1)
    for engine in (off, here):
        engine.begin("bench.inside_vllm:timed_request", tokens, 1)
    expected, _ = (Timing(*engine.end()).tokens for engine in (off, here))

    def hit(engine: Any) -> float:
        if engine is not off:
            require(engine.call("reset_prefix_cache"), "vLLM kept its own cache.")
        if engine is there:
            its_sidecar.post("/v1/reset")
        timing = ask(engine, tokens, 1)
        require(timing.cached == (len(tokens) - 1) // BLOCK * BLOCK, f"Only {timing.cached} tokens were a hit.")
        require(timing.tokens == expected, "A hit changed the answer.")
        return timing.first_token_ms

    trials = {_OWN_CACHE: lambda: hit(off), OURS: lambda: hit(here), _PEER: lambda: hit(there)}
    samples = interleave(trials, scale.rounds)
    fetched = its_sidecar.get("/v1/stats")["peerHits"]
    require(fetched >= scale.rounds * ((len(tokens) - 1) // BLOCK), "The hits did not come from the peer.")
    for origin, series, most in (("the local pool", OURS, 1.25), ("a peer", _PEER, 1.25)):
        title = f"{name}, TTFT of {len(tokens):,} tokens from {origin}"
        pair = {OURS: samples[series], _OWN_CACHE: samples[_OWN_CACHE]}
        yield Row(title, "ms", pair, [Check(_OWN_CACHE, at_most=most)])


def ask(engine: Any, tokens: list[int], count: int) -> Timing:
    return Timing(*engine.call("bench.inside_vllm:timed_request", tokens, count))


def _folder_of(model: str) -> str:
    """`make bench` has downloaded it."""
    command = [str(RIG), "exec", "hf", "download", "--quiet", model, "config.json"]
    return str(
        Path(subprocess.check_output(command, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"}).strip()).parent
    )
