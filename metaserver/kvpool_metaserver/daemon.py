"""Run the metaserver until it is told to stop. It keeps nothing on disk: sidecars tell a new one all it needs."""

import logging
import time
from pathlib import Path

from kvpool_common.address import Address
from kvpool_common.auth.token import Token
from kvpool_common.policy.base import Policy
from kvpool_common.process import set_up_daemon, start_vital_thread, steady_time, stop_requested, tune_for_latency
from kvpool_common.serving.http_server import serve_admin
from kvpool_common.serving.listening import listen_on
from kvpool_metaserver.admin import metaserver_app
from kvpool_metaserver.service import DirectoryService
from kvpool_metaserver.streams import StreamServer

# Under load, requests gather for a moment after each batch. A lone caller never waits for that.
_GATHER_SECONDS = 0.004
_CROWD = 2  # requests in one batch


def run(*, listen: Address, admin: Address, policy: Policy, owner_threshold: int, token_file: Path | None) -> None:
    set_up_daemon()
    stop = stop_requested()
    token = Token(token_file)
    service = DirectoryService(policy=policy, owner_threshold=owner_threshold, clock=steady_time)
    admin_listener = listen_on(admin, flag="--admin")
    server = StreamServer(listen, token)
    start_vital_thread("directory", lambda: _serve(server, service))
    start_vital_thread("sizing", service.sizer.run)
    serve_admin(metaserver_app(service), admin_listener)
    tune_for_latency()
    logging.info("Metaserver on %s with policy %s; admin API on http://%s.", listen, policy.name, admin)
    if token_file is None and not listen.is_loopback:
        logging.warning("Sidecars will be refused: off loopback the metaserver needs --token-file.")
    stop.wait()


def _serve(server: StreamServer, service: DirectoryService) -> None:
    while True:
        arrivals = server.receive(wait=not service.has_work)
        service.serve(arrivals)
        if len(arrivals) >= _CROWD and not service.has_work:
            time.sleep(_GATHER_SECONDS)
