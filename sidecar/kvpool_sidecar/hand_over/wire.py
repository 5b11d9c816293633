"""Offers and rooms as messages. Every time in a message is on the taker's clock."""

import numpy as np

from kvpool.protocol.keys import unpack_distinct_keys
from kvpool_common.api.proto import peer_pb2 as pb
from kvpool_sidecar.cache.offers import MAX_OFFER_BLOCKS, Offer, Room


def pack_offer(offer: Offer, *, ahead: int) -> pb.Offer:
    """The taker's clock is `ahead` of the giver's by this many nanoseconds."""
    return pb.Offer(
        keys=offer.keys.tobytes(),
        used_at=(offer.used_at + ahead).tobytes(),
        written_at=(offer.written_at + ahead).clip(1).tobytes(),
        retained=offer.retained.tobytes(),
    )


def unpack_offer(packed: pb.Offer) -> Offer:
    keys = unpack_distinct_keys(packed.keys)
    if len(keys) > MAX_OFFER_BLOCKS:
        raise ValueError(f"The offer names {len(keys)} blocks and the limit is {MAX_OFFER_BLOCKS}. Split it.")
    used_at, written_at = np.frombuffer(packed.used_at, np.int64), np.frombuffer(packed.written_at, np.int64)
    offer = Offer(keys, used_at, written_at, np.frombuffer(packed.retained, np.uint8) != 0)
    if any(len(column) != len(keys) for column in offer) or (used_at[1:] > used_at[:-1]).any():
        raise ValueError("An offer gives two times and a class for each block, the most recently used first.")
    return offer


def pack_room(room: Room) -> pb.Room:
    return pb.Room(**room._asdict())


def unpack_room(room: pb.Room, *, ahead: int) -> Room:
    reset_at = room.reset_at - ahead if room.reset_at else 0
    return Room(room.capacity, room.free, room.spares, room.oldest - ahead, reset_at, room.has_engine)
