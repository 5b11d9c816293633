"""The `keeper` policy's side rule: which of prefill and decode saves a prompt that both have computed or pulled."""


def saves_prompt(*, decode_side: bool, draw: int, decode_share: float | None) -> bool:
    """Both sides get opposite answers from the same `draw`, 64 bits of the hash of the prompt's last full block.

    `decode_share` is None under another policy, or while the metaserver is out of reach. It is 0 where no node
    calls itself a decode node, as under `kv_both`. Both sides then save, or the decode side's memory would lie idle.
    """
    return not decode_share or (draw / 2**64 < decode_share) == decode_side
