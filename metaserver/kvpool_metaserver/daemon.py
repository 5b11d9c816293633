"""Run the metaserver until it is told to stop. It keeps nothing on disk: sidecars tell a new one all it needs."""

import logging
from pathlib import Path

from kvpool_common.address import Address
from kvpool_common.api.proto.directory_pb2_grpc import add_DirectoryServicer_to_server
from kvpool_common.api.reports import MAX_MEMBERS
from kvpool_common.auth.token import Token
from kvpool_common.policy.base import Policy
from kvpool_common.process import set_up_daemon, start_vital_thread, stop_requested, tune_for_latency
from kvpool_common.serving.http_server import serve_admin
from kvpool_common.serving.listening import listen_on
from kvpool_common.serving.rpc import rpc_server
from kvpool_metaserver.admin import metaserver_app
from kvpool_metaserver.service import DirectoryService


def run(*, listen: Address, admin: Address, policy: Policy, owner_threshold: int, token_file: Path | None) -> None:
    set_up_daemon()
    stop = stop_requested()
    token = Token(token_file)
    service = DirectoryService(policy=policy, owner_threshold=owner_threshold, token=token, address=listen)
    admin_listener = listen_on(admin, flag="--admin")
    most_calls = MAX_MEMBERS + 64  # streams that are being replaced count twice
    server = rpc_server(listen, token, most_calls=most_calls)
    add_DirectoryServicer_to_server(service, server)
    server.start()
    start_vital_thread("upkeep", service.keep_up)
    serve_admin(metaserver_app(service), admin_listener)
    tune_for_latency()
    logging.info("Metaserver on %s with policy %s; admin API on http://%s.", listen, policy.name, admin)
    if token_file is None and not listen.is_loopback:
        logging.warning("Sidecars will be refused: off loopback the metaserver needs --token-file.")
    stop.wait()
    server.stop(0).wait()
