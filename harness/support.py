"""Helpers that several kinds of tests share."""

import hashlib
import time

import numpy as np


def eventually(predicate, seconds=30):
    """Return the first truthy answer. A daemon that does not listen yet counts as a no."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            if answer := predicate():
                return answer
        except OSError as error:
            answer = error
        assert time.monotonic() < deadline, f"still {answer!r} after {seconds} s"
        time.sleep(0.05)


def hashes_of(name, count):
    return [hashlib.sha256(f"{name}/{position}".encode()).digest() for position in range(count)]


def bytes_of(hashes, block_bytes):
    """The one right content of each block."""
    return np.frombuffer(b"".join(hashlib.shake_128(each).digest(block_bytes) for each in hashes), np.uint8)


def metric(daemon, sample):
    """Return the value of a sample such as `kvpool_hits_total{source="peer"}`."""
    samples = dict(line.rsplit(" ", 1) for line in daemon.metrics_text().splitlines() if not line.startswith("#"))
    return float(samples[sample])
