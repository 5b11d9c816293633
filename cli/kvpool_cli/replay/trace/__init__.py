"""Read a request trace in the format of Mooncake, of Alibaba's Bailian, or of AIPerf's sessions.

None of them states its block size or its unit of time, and a wrong guess gives a believable but wrong hit rate. So each
is taken from the file only where that settles it. Otherwise the trace is refused, with the flag to give.

Each line imports only from those below it:

- `assemble` turns rows into a workload, and `file` reads them. Only `file` does I/O.
- `block_size` and `time_unit` find what the file does not state, `sessions` gives each turn its whole prompt, and
  `prefixes` numbers the blocks.
- `rows` defines a row, the limits and the error, and `timing` says how long an engine takes.
"""

from pathlib import Path

from kvpool_cli.replay.trace.assemble import assemble
from kvpool_cli.replay.trace.file import read_rows
from kvpool_cli.replay.trace.rows import BadTrace
from kvpool_cli.replay.trace.time_unit import TimeUnit
from kvpool_cli.replay.workload import Workload

__all__ = ["BadTrace", "TimeUnit", "read_trace"]


def read_trace(path: Path, *, block_tokens: int | None = None, time_unit: TimeUnit | None = None) -> Workload:
    return assemble(path.name, read_rows(path), block_tokens=block_tokens, time_unit=time_unit)
