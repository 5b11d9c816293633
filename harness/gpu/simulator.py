"""A GPU in host memory, under the names of torch.cuda and of the driver's library, that enforces CUDA's rules.

Streams are lazy: queued work runs only when a thread waits for an event behind it. So a copy that is not ordered after
the engine's work reads stale bytes, and one that nobody waits for never happens.

The rules are those documented in CUDA 13.0's `cuda.h`. It cannot show what a real driver does otherwise.
"""

import ctypes
import threading
from collections import deque
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from types import SimpleNamespace
from unittest import mock

import torch

from kvpool.engine.copies import cuda_driver, device

CONTEXT, RELAXED = 0xC0DE_0000_0000, 2
IN_STREAM_ORDER, IN_ANY_ORDER = 1, 3
INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, ALREADY_REGISTERED, CAPTURE_UNSUPPORTED = 1, 2, 201, 712, 900

_Words, _Handle = POINTER(c_uint64), POINTER(c_void_p)


class Stream:
    def __init__(self, number):
        self.cuda_stream, self.queue, self.done = number, deque(), 0
        self._lock = threading.Lock()

    def run_until(self, count):
        with self._lock:
            while self.done < count:
                self.queue.popleft()()
                self.done += 1


class Event:
    def __init__(self, blocking=False):
        self._blocking = blocking

    def record(self, stream):
        with stream._lock:
            self._stream, self._count = stream, stream.done + len(stream.queue)

    def synchronize(self):
        assert self._blocking, "the thread would spin"
        self._stream.run_until(self._count)


class _Thread(threading.local):
    stream, contexts, capture_mode = None, (), 0


class Gpu:
    """Within `with`, kvpool's CUDA code runs on this. Another thread is always capturing a graph."""

    def __init__(self):
        self.compute = Stream(0)
        self.pinned = {}  # address: size
        self.batches = []  # (number of copies, order of access to the sources)
        self.pinnable_pieces, self.keeps_addresses = float("inf"), True
        self._streams, self._thread = [self.compute], _Thread()
        self._batch_copy = CFUNCTYPE(
            c_int, _Words, _Words, _Words, c_size_t, POINTER(c_int), _Words, c_size_t, _Words, c_void_p
        )(self._copy_batch)

    def __enter__(self):
        self._patches = [
            mock.patch.multiple(
                torch.cuda,
                Stream=self._new_stream,
                Event=Event,
                current_stream=lambda device=None: self._thread.stream or self.compute,
                set_stream=lambda stream: setattr(self._thread, "stream", stream),
            ),
            mock.patch.object(cuda_driver, "_load_library", self._library),
        ]
        for patch in self._patches:
            patch.start()
        return self

    def __exit__(self, *error):
        for patch in self._patches:
            patch.stop()

    def copier(self, kernels=None):
        driver = cuda_driver.CudaDriver(0)
        return device.CudaCopier(torch.device("cuda:0"), driver, kernels or device.DriverKernels(driver))

    def is_pinned(self, address, size):
        return any(start <= address and address + size <= start + length for start, length in list(self.pinned.items()))

    def _new_stream(self, device):
        self._streams.append(Stream(len(self._streams)))
        return self._streams[-1]

    def _library(self):
        """C functions with the signatures of cuda.h, so that the arguments pass through ctypes as they would."""
        signatures = {
            "cuDeviceGet": (lambda out, index: _put(out, index), POINTER(c_int), c_int),
            "cuDevicePrimaryCtxRetain": (lambda out, device: _put(out, CONTEXT), _Handle, c_int),
            "cuDeviceGetAttribute": (self._attribute, POINTER(c_int), c_int, c_int),
            "cuCtxPushCurrent_v2": (self._push, c_void_p),
            "cuCtxPopCurrent_v2": (self._pop, _Handle),
            "cuThreadExchangeStreamCaptureMode": (self._exchange_mode, POINTER(c_int)),
            "cuMemHostRegister_v2": (self._register, c_void_p, c_size_t, c_uint),
            "cuMemHostUnregister": (self._unregister, c_void_p),
            "cuGetProcAddress_v2": (self._find, c_char_p, _Handle, c_int, c_uint64, c_void_p),
        }
        return SimpleNamespace(**{name: CFUNCTYPE(c_int, *types)(body) for name, (body, *types) in signatures.items()})

    def _attribute(self, out, attribute, device):
        return _put(out, self.keeps_addresses) if attribute == 91 else INVALID_VALUE

    def _push(self, context):
        self._thread.contexts += (context,)
        return 0

    def _pop(self, out):
        out[0], self._thread.contexts = self._thread.contexts[-1], self._thread.contexts[:-1]
        return 0

    def _exchange_mode(self, mode):
        mode[0], self._thread.capture_mode = self._thread.capture_mode, mode[0]
        return 0

    def _refusal(self):
        if self._thread.contexts[-1:] != (CONTEXT,):
            return INVALID_CONTEXT
        return 0 if self._thread.capture_mode == RELAXED else CAPTURE_UNSUPPORTED

    def _touches_pinned(self, address, size):
        return any(start < address + size and address < start + length for start, length in list(self.pinned.items()))

    def _register(self, address, size, flags):
        if refusal := self._refusal():
            return refusal
        if len(self.pinned) >= self.pinnable_pieces:
            return OUT_OF_MEMORY
        if self._touches_pinned(address, size):
            return ALREADY_REGISTERED
        self.pinned[address] = size
        return 0

    def _unregister(self, address):
        return self._refusal() or (0 if self.pinned.pop(address, None) else INVALID_VALUE)

    def _find(self, name, out, version, flags, status):
        known = name == b"cuMemcpyBatchAsync" and 12080 <= version < 13000  # from then on it has another signature
        return _put(out, ctypes.cast(self._batch_copy, c_void_p).value if known else 0)

    def _copy_batch(self, targets, sources, sizes, count, attributes, starts, attribute_count, failed_at, stream):
        copies = list(zip(targets[:count], sources[:count], sizes[:count], strict=True))
        ends = [(address, size) for *addresses, size in copies for address in addresses]
        straddles = any(self._touches_pinned(*end) and not self.is_pinned(*end) for end in ends)
        if straddles or not stream or not 0 < attribute_count <= count or starts[0]:
            return INVALID_VALUE
        if refusal := self._refusal():
            return refusal
        self.batches.append((count, attributes[0]))
        self._streams[stream].queue.append(lambda: [ctypes.memmove(*copy) for copy in reversed(copies)])
        return 0


def _put(out, value):
    out[0] = value
    return 0
