"""Pin the pool for a GPU while the engine serves. Needs numpy alone.

Pinning holds a lock of the driver's for about 0.1 s per GB, and the engine's own launches wait for that lock. So the
pool is pinned in small pieces, front to back, with a rest after each. Pieces not yet pinned work too, more slowly.

If the driver refuses a piece, the rest stays as it is. Nothing is pinned where the GPU cannot reach pinned memory at
the host's addresses, as under WSL.
"""

import time
import weakref
from collections.abc import Callable, Iterator

from kvpool.engine.copies import plan
from kvpool.engine.copies.cuda_driver import CudaDriver, CudaError
from kvpool.engine.stand_down import logger
from kvpool.protocol.layout import Bytes
from kvpool.session.mapping import Mapping

REST_FACTOR = 2  # times as long as the piece took


class Pinner:
    def __init__(self, driver: CudaDriver) -> None:
        self._driver = driver
        self._ends: weakref.WeakKeyDictionary[Mapping, int] = weakref.WeakKeyDictionary()

    def pinned_end(self, mapping: Mapping) -> int:
        """Return the address up to which `mapping` is pinned. It stays so for as long as `mapping` lives."""
        return self._ends.get(mapping, 0)

    def pin(self, mapping: Mapping, wanted: Callable[[], bool]) -> None:
        """Return when all is pinned, the driver refuses, or `wanted` says no."""
        pinned: list[int] = []
        weakref.finalize(mapping, _unpin, self._driver, pinned, mapping.memory).atexit = False
        try:
            with self._driver.borrow_thread():
                if not self._driver.pinned_memory_keeps_its_address():
                    raise CudaError("This device cannot reach pinned memory at the host's addresses.")
                for address, end in _pieces(mapping.memory):
                    if not wanted():
                        return
                    start = time.monotonic()
                    self._driver.pin(address, end - address)
                    pinned.append(address)
                    self._ends[mapping] = end
                    time.sleep(REST_FACTOR * (time.monotonic() - start))
        except CudaError as error:
            logger.warning("kvpool: the pool is not wholly pinned, so copies will be slower. %s", error)


def _pieces(memory: Bytes) -> Iterator[tuple[int, int]]:
    address = memory.ctypes.data
    last = address + len(memory)
    while address < last:
        end = min(last, (address // plan.PIECE_BYTES + 1) * plan.PIECE_BYTES)
        yield address, end
        address = end


def _unpin(driver: CudaDriver, pinned: list[int], _keep_mapped: Bytes) -> None:
    with driver.borrow_thread():
        for address in pinned:
            driver.unpin(address)
