"""Receive an engine's KV events, as llm-d's router does."""

import queue
import threading

import msgspec
import zmq

from harness.routers.llm_d import LlmD


def events_config(endpoint, **more):
    return {"enable_kv_cache_events": True, "endpoint": endpoint, **more}


class Subscriber:
    """Listens on a port of loopback, to which the engine connects. With `connect`, the engine listens."""

    def __init__(self, port, *, connect=False):
        self.endpoint = f"tcp://127.0.0.1:{port}"
        self.batches = []  # each is the time, the events and the data parallel rank
        self._router, self._payloads, self._closing = LlmD(), queue.SimpleQueue(), threading.Event()
        self._socket = zmq.Context.instance().socket(zmq.SUB)
        self._socket.subscribe(b"")
        (self._socket.connect if connect else self._socket.bind)(self.endpoint)
        self._thread = threading.Thread(target=self._receive, daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._closing.set()
        self._thread.join()
        self._socket.close(linger=0)

    @property
    def router(self):
        """What the router knows after all events so far. It fails if one of the pool's breaks its rules."""
        while not self._payloads.empty():
            self.batches.append(batch := msgspec.msgpack.decode(self._payloads.get()))
            for event in batch[1]:
                self._router.apply(event)
        assert not self._router.faults, self._router.faults
        return self._router

    def _receive(self):
        """A socket that listens subscribes to a new publisher only while it is polled."""
        while not self._closing.is_set():
            if self._socket.poll(50):
                _topic, _number, payload = self._socket.recv_multipart()
                self._payloads.put(payload)
