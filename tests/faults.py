"""What the fault tests and the chaos run share: a look into the directory."""

from contextlib import closing

import numpy as np

from harness.pool_file import pool_file
from kvpool_common.api.proto import directory_pb2 as pb
from kvpool_common.auth.token import Token
from kvpool_sidecar.cache.slots import RETAINED
from kvpool_sidecar.directory.stream import DirectoryStream, StreamEnded

_AUDITOR = pb.Hello(address="auditor.invalid:1", group="gated")  # it lists no block, so nobody calls it


def directory_errors(metaserver, sidecars, *, token_file=None):
    """Compare the directory with the pools' files, key by key."""
    errors, held = [], 0
    stream = DirectoryStream(metaserver.listen, Token(token_file), on_answer=lambda _: None, on_end=lambda: None)
    with closing(stream):
        numbers = {}
        for sidecar in sidecars:
            table = pool_file(sidecar)[0]
            keys = table.keys[table.states >= RETAINED]
            held += len(keys)
            try:
                answer = stream.ask(pb.Request(hello=_AUDITOR, query=keys.tobytes()), timeout=30)
            except StreamEnded as error:
                return [str(error)]
            numbers |= {member.address: member.number for member in answer.roster.members}
            bits = np.unpackbits(np.frombuffer(answer.owner_masks, np.uint8), bitorder="little")
            listed = (
                bits.reshape(len(keys), -1)[:, numbers[sidecar.listen]].sum()
                if sidecar.listen in numbers and len(keys)
                else 0
            )
            if listed != len(keys):
                errors.append(f"{sidecar.listen} holds {len(keys)} blocks, of which {listed} are listed")
    if (records := metaserver.get("/v1/redundancy")["ownerRecords"]) != held:
        errors.append(f"the directory has {records} records for {held} blocks")
    return errors
