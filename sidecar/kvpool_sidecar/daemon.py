"""The sidecar's daemon process. The supervisor starts it, and takes its heartbeats as proof that it is not frozen."""

import logging
import os
import sys
import time
from pathlib import Path

from kvpool.protocol import deadlines
from kvpool_common.api.proto.peer_pb2_grpc import add_PeerServicer_to_server
from kvpool_common.auth.token import Token
from kvpool_common.errors import StartupError
from kvpool_common.process import die_with_parent, set_up_daemon, set_up_logging, stop_requested, tune_for_latency
from kvpool_common.serving.http_server import serve_admin
from kvpool_common.serving.listening import listen_on
from kvpool_common.serving.rpc import rpc_server
from kvpool_sidecar.admin import sidecar_app
from kvpool_sidecar.app import Sidecar
from kvpool_sidecar.engines.listener import listen_for_engines, prepare_socket_folder
from kvpool_sidecar.peers.service import MAX_CALLS
from kvpool_sidecar.settings import Settings
from kvpool_sidecar.supervisor import CANNOT_START, HEARTBEAT_SECONDS


def run(settings: Settings, heartbeat_fd: int) -> None:
    set_up_daemon()
    stop = stop_requested()
    admin_listener = listen_on(settings.admin, flag="--admin")
    token = Token(Path(settings.token_file) if settings.token_file else None)
    peer_server = rpc_server(settings.listen, token, most_calls=MAX_CALLS)
    prepare_socket_folder(settings)
    sidecar = Sidecar(settings, token)
    sidecar.start(listen_for_engines(settings))
    add_PeerServicer_to_server(sidecar.peer_service, peer_server)
    peer_server.start()
    serve_admin(sidecar_app(sidecar), admin_listener)
    tune_for_latency()

    def beat() -> None:
        sidecar.keep_up()  # takes the pool's lock, so a deadlock also stops the heartbeat
        os.write(heartbeat_fd, b".")

    while not stop.is_set():
        beat()
        if sidecar.unready() is None:
            sidecar.departure.watch_leave_file()
        stop.wait(HEARTBEAT_SECONDS)
    stopped_at = time.monotonic()
    sidecar.departure.stop()
    while not sidecar.departure.wait(HEARTBEAT_SECONDS):
        beat()
    sidecar.leave(stopped_at=stopped_at)
    peer_server.stop(grace=1).wait(deadlines.LAST_ANSWERS)  # the answer to the last Release may still be on its way
    sidecar.close()
    os.unlink(settings.socket)
    logging.info("Stopped.")


def main(settings: str, supervisor: str, heartbeat_fd: str) -> None:
    die_with_parent(int(supervisor))
    set_up_logging()
    try:
        run(Settings.from_json(settings), int(heartbeat_fd))
    except StartupError as error:
        print(f"kvpool: {error}", file=sys.stderr, flush=True)
        os._exit(CANNOT_START)
    except Exception:
        logging.exception("The daemon failed.")
        os._exit(1)
    os._exit(0)  # a fetch's thread may be waiting for a peer, and must not be joined


if __name__ == "__main__":
    main(*sys.argv[1:])
