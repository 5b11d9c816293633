import json

import numpy as np
from click.testing import CliRunner

from kvpool_cli.commands.simulate import command as simulate
from kvpool_cli.replay.workload import Workload, WorkloadRequest


def run(*arguments, command=simulate):
    return CliRunner().invoke(command, [str(argument) for argument in arguments], catch_exceptions=False)


def results(*arguments, command=simulate):
    """Return the JSON objects, by policy and size."""
    finished = run(*arguments, "--json", command=command)
    assert finished.exit_code == 0, finished.output
    return {(result["policy"], result["tokens"]): result for result in json.loads(finished.stdout)}


def workload_of(*prompts):
    """One request a second, each saved before the next."""
    requests = [WorkloadRequest(n * 1000, n * 1000 + 100, np.array(prompt)) for n, prompt in enumerate(prompts)]
    return Workload("test", requests, 1 + max(map(max, prompts)), 512, 512, (4_000_000,))


def row(timestamp, input_length, hash_ids, **others):
    return {"timestamp": timestamp, "input_length": input_length, "hash_ids": hash_ids} | others


def json_lines(rows):
    return "".join(json.dumps(each) + "\n" for each in rows)


def trace_text(prompts, *, apart_ms=1000):
    return json_lines(row(n * apart_ms, 512 * len(prompt), prompt, output_length=9) for n, prompt in enumerate(prompts))


def chatty_prompts(count):
    """A shared system prompt, and conversations that come back after a while with a few more blocks."""
    random = np.random.RandomState(0)
    chats, prompts, blocks = [], [], 1
    for _ in range(count):
        history = chats.pop(random.randint(len(chats))) if len(chats) > 12 and random.rand() < 0.75 else [0]
        added = random.randint(1, 6)
        prompts.append([*history, *range(blocks, blocks + added)])
        blocks += added
        chats = [*chats[-23:], prompts[-1]]
    return prompts
