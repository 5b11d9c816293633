"""One client process: its threads save, load and demote through the public client, and check every loaded byte."""

import hashlib
import os
import random
import sys
import threading
import time
import traceback

import numpy as np

import kvpool
from kvpool import client as pool_client
from kvpool.protocol.keys import KeyMaker
from kvpool.session.connection import Connection
from kvpool_common.process import die_with_parent
from tests.chaos.board import BLOCK_BYTES, DEADLINE_SECONDS, FINGERPRINT, THREADS, content, open_board

CLIENTS_PER_SIDECAR = 2

_MEAN_PAUSE_SECONDS = 0.3
_CHAINS_ON_DISK = 12  # of each thread, roughly
_KEYS = KeyMaker(FINGERPRINT, BLOCK_BYTES)


class Worker(threading.Thread):
    def __init__(self, pool, board, client, number, seed):
        super().__init__(daemon=True)
        self._pool, self._board, self._client, self._number = pool, board, client, number
        self._random = random.Random(f"{seed}/{client}/{number}/{board['calls'][client, number]}")

    def run(self):
        while True:
            self._board["resting"][self._client, self._number] = resting = self._board["rest"][self._client]
            time.sleep(0.1 if resting else self._random.expovariate(1 / _MEAN_PAUSE_SECONDS))
            if not resting:
                try:
                    self._random.choices([self._save, self._load, self._save_again, self._demote], [2, 6, 1, 1])[0]()
                except Exception:
                    self._complain("raised", traceback.format_exc())

    def dawdle(self):
        """Stall in the middle of a copy, as a descheduled rank would, for long enough to outlast a daemon."""
        self.note_progress(time.monotonic())
        if self._number == 0 and self._random.random() < 0.5:
            time.sleep(self._random.uniform(0, 5))
            self._since = time.monotonic()

    def note_progress(self, at):
        waited, self._since = at - self._since, at
        if self._freezes % 2 == 0 and self._freezes == self._board["freezes"][self._client]:
            longest = self._board["longest_ms"][self._client]
            longest[self._number] = max(longest[self._number], waited * 1000)
            if waited > DEADLINE_SECONDS:
                self._complain("late", f"A call went {waited:.2f} s without progress.")

    def _save(self):
        self._count("chains")
        self._store(_chain(self._client, self._number, self._board["chains"][self._client, self._number]))

    def _save_again(self):
        """Only this node's own chains, so that another node's can come only by a fetch or from a disk."""
        first = self._client - self._client % CLIENTS_PER_SIDECAR
        self._store(self._recent_chain(range(first, first + CLIENTS_PER_SIDECAR))[1])

    def _store(self, hashes):
        self._timed(self._pool.save, hashes, content(_KEYS.derive_each(hashes)))

    def _load(self):
        client, hashes = self._recent_chain(among=self._random.choices([2, _CHAINS_ON_DISK], [3, 1])[0])
        out = np.zeros((len(hashes), BLOCK_BYTES), np.uint8)
        loaded = self._timed(self._pool.load, hashes, out)
        if not np.array_equal(out[:loaded], content(_KEYS.derive_each(hashes[:loaded]))):
            self._complain("wrong", f"A load of {loaded} blocks from {hashes[0].hex()} on has wrong bytes.")
        self._count("loaded", loaded)
        if client // CLIENTS_PER_SIDECAR != self._client // CLIENTS_PER_SIDECAR:
            self._count("loaded_foreign", loaded)

    def _demote(self):
        self._timed(self._pool.demote, self._recent_chain()[1])

    def _recent_chain(self, clients=None, among=2):
        client, thread = self._random.choice(clients or range(len(self._board))), self._random.randrange(THREADS)
        return client, _chain(client, thread, self._board["chains"][client, thread] - self._random.randrange(among))

    def _timed(self, call, *arguments):
        self._freezes, self._since = self._board["freezes"][self._client], time.monotonic()
        answer = call(*arguments)
        self.note_progress(time.monotonic())
        self._count("calls")
        return answer

    def _count(self, counter, amount=1):
        self._board[counter][self._client, self._number] += amount

    def _complain(self, counter, text):
        print(f"{time.strftime('%T')} client {self._client}: {text}", flush=True)
        self._count(counter)


def _chain(*name):
    """Between 1 and 16 hashes."""
    stream = hashlib.shake_128("/".join(map(str, name)).encode()).digest(257)
    return [stream[start : start + 16] for start in range(0, 16 * (1 + stream[-1] % 16), 16)]


def _watch_the_client():
    copy_rows, settle = pool_client.copy_rows, Connection.settle

    def copy_in_halves(target, target_rows, source, source_rows):
        half = len(target_rows) // 2
        copy_rows(target, target_rows[:half], source, source_rows[:half])
        threading.current_thread().dawdle()
        copy_rows(target, target_rows[half:], source, source_rows[half:])

    def settle_and_note_progress(link, call, *, wait):
        first_deadline, over, worker = call.deadline, settle(link, call, wait=wait), threading.current_thread()
        if call.deadline > first_deadline and isinstance(worker, Worker):
            worker.note_progress(call.deadline - call.patience)
        return over

    pool_client.copy_rows, Connection.settle = copy_in_halves, settle_and_note_progress


def main(socket_path, board_path, client, seed, parent):
    die_with_parent(int(parent))
    _watch_the_client()
    board = open_board(board_path)
    pool = kvpool.connect(socket_path, fingerprint=FINGERPRINT, block_bytes=BLOCK_BYTES)
    workers = [Worker(pool, board, int(client), number, seed) for number in range(THREADS)]
    for worker in workers:
        worker.start()
    workers[0].join()
    os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
