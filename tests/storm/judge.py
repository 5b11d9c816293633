"""Compare answers with those of an engine that has no kvpool, and the pools' blocks with a cold computation."""

import numpy as np

from harness.engine.nursery import nixl
from harness.pool_file import pool_file
from kvpool.protocol.layout import size_for
from kvpool_sidecar.cache.slots import RETAINED
from tests.storm.plan import TOLERANCE
from tests.storm.pods import common_options

_BATCH = 256


def _start(nursery, model, sidecar=None, **options):
    def prepare(process):
        process.call("tests.storm.inside:prepare", token_by_token=model.token_by_token)

    roomy = {"kv_cache_memory_bytes": 256 << 20}
    return nursery.engine(model.name, sidecar, prepare=prepare, **common_options(model) | roomy | options)


def references(nursery, model, folder, variants):
    """Return a `Reference` for each variant, all on one engine.

    It has no connector. Where chunks change nothing, it has no prefix cache either, so every answer is cold.
    """
    engine = _start(nursery, model, max_num_seqs=32, enable_prefix_caching=model.name == "gdn")

    def lora_for(variant):
        variant.write(volume := folder / f"cold-{variant.version}")
        return variant.request(volume)

    return {variant: Reference(engine, variant and lora_for(variant)) for variant in variants}


class Reference:
    def __init__(self, engine, lora):
        self._engine, self._lora = engine, lora
        self._known = {}
        self.largest_gap = 0.0

    def learn(self, questions):
        lengths = {}
        for text, length in questions:
            if len(self._known.get(tuple(text), [()])[0]) < length:
                lengths[tuple(text)] = max(length, lengths.get(tuple(text), 0))
        asked = [(list(text), length) for text, length in lengths.items()]
        for start in range(0, len(asked), _BATCH):
            batch = asked[start : start + _BATCH]
            results = self._engine.call("tests.storm.inside:answer_all", batch, self._lora)
            self._known |= {tuple(text): result for (text, _), result in zip(batch, results, strict=True)}

    def continuation(self, text):
        return self._known[tuple(text)][0]

    def fault_in(self, text, tokens, logprobs):
        """Return what is wrong with an answer, if anything. Of two tokens that tie, either is right."""
        self.learn([(text, len(tokens))])
        for position, (token, logprob, right, best) in enumerate(
            zip(tokens, logprobs, *self._known[tuple(text)], strict=False)
        ):
            gap = max(abs(logprob - best[right]), abs(logprob - best.get(token, -np.inf)))
            if not gap <= TOLERANCE:
                return f"token {position} is {token} at {logprob:.4f}, and not {right} at {best[right]:.4f}"
            self.largest_gap = max(self.largest_gap, gap)
            if token != right and (rest := position + 1) < len(tokens):
                return self.fault_in(text + tokens[:rest], tokens[rest:], logprobs[rest:])
        return None


def audit(plan, nursery, fleet, held, texts):
    """Return the faults in the blocks that are `held`, each with its key. `texts` has all that each variant computed.

    The right bytes come from an engine that loads nothing, never has to use a device block again, and saves every
    window and state into an empty pool.
    """
    model = plan.model
    sidecar = fleet.sidecar(size=size_for(8192, model.slot_bytes))
    options = {"max_num_seqs": 16, "prefix_cache_retention_interval": None}
    if model.recurrent and not model.token_by_token:  # a state is kept only where a step ends
        options["max_num_batched_tokens"] = model.block
    if plan.split:  # NIXL changes the layout of a recurrent state
        options["kv_transfer_config"] = nixl("kv_producer")
    engine = _start(nursery, model, sidecar, **options)
    engine.wait_attached()

    engine.call("set_stepping", False)
    (volume := fleet.folder / "audit").mkdir()
    engine.call("os:chdir", volume)
    wanted = {key for key, _ in held}
    for variant, own_texts in texts.items():
        if lora := variant and variant.request():  # the pods' path, which the hashes cover
            variant.write(volume)
            engine.call("add_lora", lora)
        needed = []
        for text, keys in zip(own_texts, engine.call("tests.storm.inside:pool_keys", own_texts, lora), strict=True):
            if not wanted.isdisjoint(keys):
                needed.append([*text[: len(text) // model.block * model.block], 0])
                wanted -= keys
        for request in [engine.submit(text, 1, transfer={"max_load_tokens": 0}, lora=lora) for text in needed]:
            engine.collect(request)
        assert engine.call("reset_prefix_cache")  # so that the audit does not rest on kvpool's own eviction
    right = blocks_in_memory(sidecar)
    faults = (_fault_in(block, right.get(key), bfloat16=model.token_by_token) for key, block in held)
    return list(filter(None, faults))


def blocks_in_memory(sidecar):
    table, slots = pool_file(sidecar)
    return {table.keys[slot].tobytes(): slots[slot] for slot in np.flatnonzero(table.states >= RETAINED)}


def _fault_in(block, right, *, bfloat16):
    if right is None:
        return "a block belongs to no text"
    used = -(-(np.flatnonzero(right)[-1] + 1) // 4) * 4  # the rest of a slot is as an earlier block left it
    if bfloat16:
        differing = np.count_nonzero(block[:used] != right[:used])
        return f"a block differs in {differing} of {used} bytes" if differing else None
    ours, theirs = block[:used].view(np.float32), right[:used].view(np.float32)
    gap = np.abs(ours - theirs).max() / np.abs(theirs).max()
    return None if gap <= TOLERANCE else f"a block is off by {gap:.2g} of its largest value"
