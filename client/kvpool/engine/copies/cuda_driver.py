"""The calls of the CUDA driver that torch does not offer. Needs numpy alone.

ctypes releases the interpreter's lock during each call. Unlike the runtime, the driver keeps no last error, so a
failure here does not surface in the engine's next kernel launch.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

from kvpool.engine.copies.plan import Plan

# From cuda.h.
_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM = 91
_CAPTURE_MODE_RELAXED = 2
_REGISTER_PORTABLE_AND_MAPPED = 0x1 | 0x2
_SOURCE_IN_STREAM_ORDER, _SOURCE_IN_ANY_ORDER = 0x1, 0x3
# CUDA 13 dropped an argument of cuMemcpyBatchAsync. Asked for by this version, every driver gives the earlier form.
_BATCH_COPY_VERSION = 12080
_BatchCopy = ctypes.CFUNCTYPE(
    c_int, c_void_p, c_void_p, c_void_p, c_size_t, c_void_p, c_void_p, c_size_t, c_void_p, c_void_p
)


class CudaError(RuntimeError):
    pass


class _CopyAttributes(ctypes.Structure):
    """CUmemcpyAttributes."""

    _fields_ = (("source_order", c_int), ("source_hint", c_int * 2), ("target_hint", c_int * 2), ("flags", c_uint))


class CudaDriver:
    """For the device that torch calls `cuda:<index>`, once torch has initialised CUDA."""

    def __init__(self, index: int) -> None:
        self._library = _load_library()
        self._device, self._context = c_int(), c_void_p()
        self._call("cuDeviceGet", byref(self._device), c_int(index))
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), self._device)  # the context that torch uses

    def adopt_thread(self) -> None:
        """Make the device's context current, and allow calls that would spoil another thread's capture of a graph."""
        self._call("cuCtxPushCurrent_v2", self._context)
        self._call("cuThreadExchangeStreamCaptureMode", byref(c_int(_CAPTURE_MODE_RELAXED)))

    @contextmanager
    def borrow_thread(self) -> Iterator[None]:
        """Like `adopt_thread`, for a thread that goes back to other work."""
        mode = c_int(_CAPTURE_MODE_RELAXED)
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            self._call("cuThreadExchangeStreamCaptureMode", byref(mode))
            try:
                yield
            finally:
                self._call("cuThreadExchangeStreamCaptureMode", byref(mode))
        finally:
            self._call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def pinned_memory_keeps_its_address(self) -> bool:
        """Where it does not, as under WSL, a batch copy from or to pinned memory faults and ends the engine."""
        answer = c_int()
        self._call("cuDeviceGetAttribute", byref(answer), c_int(_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM), self._device)
        return bool(answer.value)

    def pin(self, address: int, size: int) -> None:
        self._call("cuMemHostRegister_v2", c_void_p(address), c_size_t(size), c_uint(_REGISTER_PORTABLE_AND_MAPPED))

    def unpin(self, address: int) -> None:
        self._call("cuMemHostUnregister", c_void_p(address))

    def copy_batch(self, plan: Plan, stream: int, *, any_source_order: bool) -> None:
        """Queue a plan that is not empty on `stream`, which is not the default one."""
        function, name = c_void_p(), c_char_p(b"cuMemcpyBatchAsync")
        self._call("cuGetProcAddress_v2", name, byref(function), c_int(_BATCH_COPY_VERSION), c_uint64(0), None)
        if not function.value:
            raise CudaError("This driver has no cuMemcpyBatchAsync. Install one for CUDA 12.8 or later.")
        attributes = _CopyAttributes(_SOURCE_IN_ANY_ORDER if any_source_order else _SOURCE_IN_STREAM_ORDER)
        applies_from, failed_at = c_size_t(0), c_size_t()
        arrays = plan.destinations.ctypes.data, plan.sources.ctypes.data, plan.sizes.ctypes.data
        result = _BatchCopy(function.value)(
            *arrays, len(plan.sizes), byref(attributes), byref(applies_from), 1, byref(failed_at), stream
        )
        _check("cuMemcpyBatchAsync", result)

    def _call(self, name: str, *arguments: object) -> None:
        _check(name, getattr(self._library, name)(*arguments))


def _load_library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(name: str, result: int) -> None:
    if result:
        raise CudaError(f"{name} failed with CUDA error {result}.")
