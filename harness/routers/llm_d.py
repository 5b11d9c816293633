"""What llm-d's router makes of one engine's KV events, by the rules in its `pkg/kvevents`. It is not that router.

- It indexes full attention and MLA only, by the chain of tokens, extra keys and adapter.
- It drops a store whose parent it does not know. It knows a hash while some medium has it.
- It counts each medium's stores, so a block that was stored twice stays after one removal.
- `AllBlocksCleared` clears all media, and an engine's restart clears nothing.
- It has no sensible weight for a medium that it does not know.

An event about the pool that these rules would drop or misread is listed in `faults`.
"""

from collections import Counter

INDEXED_KINDS = ("full_attention", "mla_attention")
MEDIA = ("GPU", "CPU", "STORAGE")


class LlmD:
    def __init__(self):
        self.faults = []
        self.described = {medium: {} for medium in MEDIA}  # by hash and group: all that the latest store said
        self._stores = {medium: Counter() for medium in MEDIA}  # by hash and group
        self._keys = {}  # the router's own, by the engine's hash

    def apply(self, event):
        medium = event.get("medium")
        if event["type"] == "AllBlocksCleared":
            self._keys.clear()
            for stores in self._stores.values():
                stores.clear()
        elif medium not in self._stores or event.get("ownership") or event.get("locality"):
            self.faults.append(("another medium, owner or place", event))
        elif event["type"] == "BlockStored":
            self._store(event, medium)
        else:
            self._remove(event, medium)

    def blocks(self, medium="CPU"):
        return len(+self._stores[medium])

    def matched(self, tokens, block, *, medium="CPU", lora=None, salt=None):
        """Return how many leading tokens of a text are in this medium, or in any of several such as "CPU STORAGE"."""
        held = {self._keys[name] for each in medium.split() for name, _ in +self._stores[each]}
        key, start = None, 0
        while start + block <= len(tokens):
            extra = tuple(filter(None, [lora, None if start else salt]))
            key = _key(key, tokens[start : start + block], lora, extra)
            if key not in held:
                break
            start += block
        return start

    def _store(self, event, medium):
        parent, size, hashes = event["parent_block_hash"], event["block_size"], event["block_hashes"]
        is_whole = event.get("kv_cache_spec_kind") in INDEXED_KINDS and len(event["token_ids"]) == size * len(hashes)
        if not is_whole or (parent is not None and not self._knows(parent)):
            self._fault(medium, "a store that is dropped", event)
            return
        common = {name: event.get(name) for name in ("lora_name", "lora_id", "kv_cache_spec_kind")}
        for at, (name, extra) in enumerate(zip(hashes, event["extra_keys"], strict=True)):
            tokens, block = event["token_ids"][at * size : (at + 1) * size], (name, event["group_idx"])
            if self._stores[medium][block]:
                self._fault(medium, "a second store", event)
            self._stores[medium][block] += 1
            self._keys[name] = _key(self._keys.get(parent), tokens, event["lora_name"], extra or ())
            lookahead = event["lookahead_token_ids"][at] if "lookahead_token_ids" in event else None
            own = {"parent": parent, "tokens": tokens, "extra": extra, "lookahead": lookahead}
            self.described[medium][block] = common | own
            parent = name

    def _remove(self, event, medium):
        for name in event["block_hashes"]:
            if self._stores[medium][name, event["group_idx"]]:
                self._stores[medium][name, event["group_idx"]] -= 1
            else:
                self._fault(medium, "a removal without a store", event)

    def _knows(self, name):
        return any(each == name for stores in self._stores.values() for each, _ in +stores)

    def _fault(self, medium, what, event):
        if medium != "GPU":
            self.faults.append((what, event))


def _key(parent, tokens, lora, extra):
    return hash((parent, tuple(tokens), lora, repr(list(extra))))
