"""Messages survive any split of the stream, and what is no frame of the protocol is an error."""

import struct

import pytest

from kvpool.protocol.messages import (
    MAX_FRAME_BYTES,
    Checkpoint,
    Counted,
    FrameReader,
    ProtocolError,
    Request,
    Reserve,
    Reset,
    frame,
)


def prefix(length, call=1):
    return struct.pack("<IQ", length, call)


def test_a_frame_is_a_length_a_call_id_and_an_array_that_starts_with_the_messages_name():
    assert frame(7, Counted(3)) == prefix(10, 7) + b"\x92\xa7Counted\x03"


def test_frames_arrive_whole_and_in_order_wherever_the_stream_is_split():
    sent = [(2**63, Reserve(bytes(16), Checkpoint("request", 1, 8, 2))), (0, Reset())]
    stream = b"".join(frame(*each) for each in sent)

    for split in range(len(stream) + 1):
        reader = FrameReader(Request)
        assert reader.feed(stream[:split]) + reader.feed(stream[split:]) == sent


def test_a_frame_over_the_limit_is_refused_before_its_body_arrives():
    assert FrameReader(Request).feed(prefix(MAX_FRAME_BYTES)) == []

    with pytest.raises(ProtocolError, match="the limit is"):
        FrameReader(Request).feed(prefix(MAX_FRAME_BYTES + 1))


@pytest.mark.parametrize(
    "body",
    [b"", b"\x92\xa7Counted\x03", b"\x92\xa6Commit\xa1x", b"\x92\xa9EndClaims\xa1\xff"],
    ids=["empty", "a reply", "text for a number", "not UTF-8"],
)
def test_a_body_that_is_no_request_is_malformed(body):
    with pytest.raises(ProtocolError, match="malformed"):
        FrameReader(Request).feed(prefix(len(body)) + body)
