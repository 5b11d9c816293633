"""Take the README's picture: the metaserver's page, while conversations pass through prefill and decode sidecars."""

import itertools
import random
import sys
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from harness.support import hashes_of
from kvpool_cli.local.fleet import Fleet
from tests.monitoring.browser import chromium
from tests.monitoring.engines import BLOCK_BYTES, attach

PREFILLS, DECODES, CONVERSATIONS, TURNS = 2, 2, 20, 10
COLUMNS = 45  # the page's whole history


@dataclass
class Conversation:
    hashes: list[bytes]
    turns: int = 0


def turns(prefills, decodes):
    """Serve one turn for each step, as engines would: load, save and hand over on one side, and save on the other."""
    chance, names = random.Random(0), itertools.count()
    system_prompt = hashes_of("system", 16)
    conversations = [Conversation(system_prompt, chance.randrange(TURNS)) for _ in range(CONVERSATIONS)]
    memory = np.zeros((1024, BLOCK_BYTES), np.uint8)
    while True:
        conversation = chance.choice(conversations)
        prompt = conversation.hashes + hashes_of(next(names), chance.randint(4, 24))
        answered = prompt + hashes_of(next(names), chance.randint(4, 24))
        prefill, decode = chance.choice(prefills), chance.choice(decodes)
        loaded = prefill.load(prompt, memory[: len(prompt)])
        prefill.save(prompt, memory[: len(prompt)])
        prefill.demote(prompt[loaded:])
        decode.save(answered, memory[: len(answered)])
        conversation.turns = (conversation.turns + 1) % TURNS
        conversation.hashes = answered if conversation.turns else system_prompt
        yield chance.expovariate(1 / 60)


def main(path):
    with Fleet() as fleet, chromium() as browser, ExitStack() as stack:
        metaserver = fleet.metaserver()
        sides = [
            [fleet.sidecar("--role", role, "--name", f"{role}-{number}", size="128Mi") for number in range(count)]
            for role, count in (("prefill", PREFILLS), ("decode", DECODES))
        ]
        fleet.wait_ready()
        page = browser.new_page(viewport={"width": 1100, "height": 600}, device_scale_factor=1.5)
        page.goto(f"http://{metaserver.admin}/")
        for pause in turns(*([stack.enter_context(attach(sidecar)) for sidecar in side] for side in sides)):
            page.wait_for_timeout(pause)
            if page.locator("#history > div").count() == COLUMNS:
                break
        page.screenshot(path=path, full_page=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
