"""Play one round, and judge it."""

import shutil
import tempfile
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress

from harness.engine.volume import blocks_on
from harness.support import eventually
from kvpool_cli.local.fleet import Fleet
from tests.storm import faults, loras
from tests.storm.clients import Client, Record
from tests.storm.judge import audit, blocks_in_memory, references
from tests.storm.pods import Pods

FAULTS = ("wrong answers", "wrong blocks", "failed requests", "dead engines", "leaked leases", "idle checks")

_CALM_SHARE = 0.1  # of the answers come after the last reset, so that the audit finds full pools
_LONGEST_SILENCE_SECONDS = 120
_MOST_FAILURES = 50
_LEASE_SECONDS = 20  # sooner than a lease expires by itself


def play(plan, nursery, without):
    """Return the round's counts. Those named in FAULTS must be zero."""
    started, record = nursery.started(), Record()
    with Fleet() as fleet:
        try:
            pods = Pods(plan, nursery, fleet, without)
            inflicted = _storm(pods, record)
            counts, found = _judge(pods, record, nursery)
        except BaseException:
            _keep_logs(nursery, fleet)
            raise
        finally:
            nursery.kill_since(started)
        for kind, complaints in found.items():
            for complaint in complaints[:5]:
                print(f"  {kind.upper()}: {complaint}")
        if any(found.values()):
            _keep_logs(nursery, fleet)
    return counts + Counter({"routes and faults": inflicted.total()} | {kind: len(found[kind]) for kind in FAULTS})


def _storm(pods, record):
    plan, calm, stop, inflicted = pods.plan, threading.Event(), threading.Event(), Counter()
    clients = [_thread(Client(number, pods, record).run, stop) for number in range(plan.clients)]
    schedules = [(faults.routes_for(plan.model), faults.ROUTE_GAP), (faults.FAULTS, faults.FAULT_GAP)]
    if plan.model.has_loras:
        schedules.append((loras.CHANGES, loras.GAP))
    troubles = [_thread(faults.inflict, pods, kinds, gap, calm, record, inflicted) for kinds, gap in schedules]
    try:
        _wait_for_answers(pods, record, plan.answers * (1 - _CALM_SHARE))
        calm.set()
        for thread in troubles:
            thread.join()
        _wait_for_answers(pods, record, max(plan.answers, len(record.answers) + plan.clients))
    finally:
        calm.set()
        stop.set()
    for thread in clients:
        thread.join()
    return inflicted


def _thread(function, *args):
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


def _wait_for_answers(pods, record, count):
    seen, since = 0, time.monotonic()
    while len(record.answers) < count and len(record.failures) < _MOST_FAILURES:
        time.sleep(0.2)
        if len(record.answers) > seen:
            seen, since = len(record.answers), time.monotonic()
        elif time.monotonic() - since > _LONGEST_SILENCE_SECONDS:
            record.failures.append(f"no answer for {_LONGEST_SILENCE_SECONDS} s")
            return


def _judge(pods, record, nursery):
    plan, found = pods.plan, {kind: [] for kind in FAULTS}
    counts = Counter(answers=len(record.answers))
    found["failed requests"] = record.failures
    found["dead engines"] = [pod.server.log()[-2000:] for pod in pods.all if not pod.is_alive()]
    if not found["dead engines"]:
        pods.wait_attached()
        found["leaked leases"] = _leaks(pods)
        counts["loads from the pool"] = pods.metric("vllm:kv_offload_load_size_count")
        counts["disk hits"] = sum(pod.count_disk_hits() for pod in pods.all)
        counts["preemptions"] = pods.metric("vllm:num_preemptions_total")
        if plan.model.has_loras:
            counts += _lora_counts(pods, record)
        found["idle checks"] = _idle_checks(plan, counts)
    for pod in pods.all:
        pod.server.kill()

    questions = defaultdict(list)  # by variant: a pod may have worked on one with either version of its adapter
    for name, text, length in record.questions:
        for variant in loras.variants_of(name):
            questions[variant].append((text, length))
    cold, texts = references(nursery, plan.model, pods.fleet.folder, questions), {}
    for variant, asked in questions.items():
        cold[variant].learn(asked)
        texts[variant] = [text + cold[variant].continuation(text) for text, _ in asked]
    for answer in record.answers:
        texts[answer.variant].append(answer.prompt + answer.tokens)
        if fault := cold[answer.variant].fault_in(answer.prompt, answer.tokens, answer.logprobs):
            where = f"after {len(answer.prompt)} tokens with {answer.cached} cached"
            found["wrong answers"].append(f"{fault}, {where}, of {answer.variant or 'the base model'}")
    largest_gap = max(each.largest_gap for each in cold.values())
    print(f"  the largest gap in a right answer's log-probabilities is {largest_gap:.1e}")

    for each in texts.values():
        each.sort(key=len, reverse=True)  # one long text covers the blocks of many
    in_memory = [block for pod in pods.all for block in blocks_in_memory(pod.sidecar).items()]
    on_disks = blocks_on(pods.disks)
    counts["blocks audited"], counts["of them on disks"] = len(in_memory) + len(on_disks), len(on_disks)
    found["wrong blocks"] = audit(plan, nursery, pods.fleet, in_memory + on_disks, texts)
    if not in_memory:
        found["idle checks"].append("the pools are empty")
    return counts, found


def _leaks(pods):
    def held():
        leased, used = pods.stat("leased"), sum(pod.metric("vllm:kv_cache_usage_perc") for pod in pods.all)
        # With NIXL, a prefill engine keeps the blocks of a request that was never pulled for half a minute.
        return [f"{leased} blocks of the pools"] * bool(leased) + ["device blocks"] * bool(used and not pods.plan.split)

    with suppress(AssertionError):
        eventually(lambda: not held(), seconds=_LEASE_SECONDS)
    return held()


def _lora_counts(pods, record):
    with_lora = [answer for answer in record.answers if answer.variant]
    return Counter(
        {
            "answers of adapters": len(with_lora),
            "hits of adapters": sum(bool(answer.cached) for answer in with_lora),
            "changes of adapters": sum(state.changes for pod in pods.all for state in pod.volume.states.values()),
            "answers not compared during those": len(record.during_changes),
        }
    )


def _idle_checks(plan, counts):
    """A round in which the pool had little to do would pass whatever kvpool does."""
    loads, answers = counts["loads from the pool"], counts["answers"]
    least = answers / (3 if plan.model.has_loras else 2)  # the requests of an adapter that changes bypass the pool
    complaints = [] if loads > least else [f"only {loads} loads from the pool in {answers} answers"]
    needed = ["hits of adapters", "changes of adapters"] if plan.model.has_loras else []
    needed += ["disk hits"] if plan.has_disks else []
    return complaints + [f"no {name}" for name in needed if not counts[name]]


def _keep_logs(nursery, fleet):
    kept = tempfile.mkdtemp(prefix="kvpool-storm-")
    for log in [*nursery.folder.glob("*.log"), *fleet.folder.glob("*/log")]:
        shutil.copy(log, f"{kept}/{log.parent.name}-{log.name}")
    print(f"  The logs are in {kept}")
