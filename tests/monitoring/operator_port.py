"""The operator's own port for metrics, with readings that the test chooses. tests/cluster has the real readings."""

import asyncio
import threading
from contextlib import contextmanager
from types import SimpleNamespace

from kvpool_common.address import Address
from kvpool_operator.metrics import Metrics, Readings
from kvpool_operator.servers import serving_admin


@contextmanager
def operator_port(port, *, leading=True, missing_sidecars=None):
    metrics, over = Metrics(lambda: Readings(leading, 0, missing_sidecars or {})), threading.Event()

    async def serve():
        async with serving_admin(Address("127.0.0.1", port), unready=lambda: None, metrics=metrics.text):
            await asyncio.to_thread(over.wait)

    thread = threading.Thread(target=asyncio.run, args=[serve()])
    thread.start()
    try:
        yield SimpleNamespace(admin=f"127.0.0.1:{port}", metrics_text=lambda: metrics.text().decode())
    finally:
        over.set()
        thread.join()
