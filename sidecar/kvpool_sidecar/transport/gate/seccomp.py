"""Have the kernel hand one process's socket calls to another, which answers them. See seccomp_unotify(2).

The filter guards the agent against the network. It is no sandbox for code that runs in the agent.
"""

import ctypes
import errno
import fcntl
import os
import platform
import select
import socket
import struct
from contextlib import suppress
from typing import NamedTuple

TRAPPED = ("bind", "listen", "accept", "accept4", "connect", "getsockname")


class Architecture(NamedTuple):
    audit_arch: int
    numbers: dict[str, int]


ARCHITECTURES = {
    "x86_64": Architecture(
        0xC000003E,
        {"bind": 49, "listen": 50, "accept": 43, "accept4": 288, "connect": 42, "getsockname": 51}
        | {"seccomp": 317, "io_uring_setup": 425},
    ),
    "aarch64": Architecture(
        0xC00000B7,
        {"bind": 200, "listen": 201, "accept": 202, "accept4": 242, "connect": 203, "getsockname": 204}
        | {"seccomp": 277, "io_uring_setup": 425},
    ),
}

# As in the kernel's headers, and equal on both architectures.
PR_SET_NO_NEW_PRIVS = 38
SECCOMP_SET_MODE_FILTER = 1
SECCOMP_FILTER_FLAG_TSYNC = 1
SECCOMP_FILTER_FLAG_NEW_LISTENER = 8
SECCOMP_FILTER_FLAG_TSYNC_ESRCH = 16
SECCOMP_RET_ERRNO = 0x00050000
SECCOMP_RET_USER_NOTIF = 0x7FC00000
SECCOMP_RET_ALLOW = 0x7FFF0000
SECCOMP_IOCTL_NOTIF_RECV = 0xC0502100
SECCOMP_IOCTL_NOTIF_SEND = 0xC0182101
SECCOMP_IOCTL_NOTIF_ADDFD = 0x40182103
SECCOMP_USER_NOTIF_FLAG_CONTINUE = 1
SECCOMP_ADDFD_FLAG_SETFD = 1

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06  # classic BPF
_NUMBER_OFFSET, _ARCH_OFFSET = 0, 4  # in struct seccomp_data
_FIRST_X32_NUMBER = 0x40000000

_INSTRUCTION = struct.Struct("HBBI")  # struct sock_filter
_NOTIFICATION = struct.Struct("Q8xi12x6Q")  # struct seccomp_notif: the id, the call's number and its arguments
_RESPONSE = struct.Struct("QqiI")  # struct seccomp_notif_resp
_ADD_FD = struct.Struct("QIIII")  # struct seccomp_notif_addfd


def hand_over_socket_calls(gate: socket.socket) -> None:
    """From now on, the process at the other end of `gate` answers this one's socket calls. Raises OSError."""
    architecture = ARCHITECTURES.get(platform.machine())
    if architecture is None:
        raise OSError(errno.ENOSYS, f"the call numbers of {platform.machine()} are unknown")
    # Opened here, since a process may always open its own memory, whatever the rules on tracing say.
    with open("/proc/self/mem", "r+b", buffering=0) as memory:
        flags = SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_TSYNC | SECCOMP_FILTER_FLAG_TSYNC_ESRCH
        notifications = install_filter(_program(architecture), flags)
        socket.send_fds(gate, [b"."], [notifications, memory.fileno()])
    os.close(notifications)  # so that the calls fail once the gate is gone
    with socket.socket() as probe:  # before Linux 5.9 the filter works, but no socket can be handed back
        probe.bind(("0.0.0.0", 0))


def install_filter(program: list[tuple[int, int, int, int]], flags: int) -> int:
    libc = ctypes.CDLL(None, use_errno=True)
    code = ctypes.create_string_buffer(b"".join(_INSTRUCTION.pack(*instruction) for instruction in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))  # struct sock_fprog
    libc.prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    number = ARCHITECTURES[platform.machine()].numbers["seccomp"]
    result: int = libc.syscall(ctypes.c_long(number), SECCOMP_SET_MODE_FILTER, flags, header)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"seccomp: {os.strerror(ctypes.get_errno())}")
    return result


def _program(architecture: Architecture) -> list[tuple[int, int, int, int]]:
    """Each instruction is an operation, how many to skip if it holds, how many if not, and an operand."""
    refuse = (_RETURN, 0, 0, SECCOMP_RET_ERRNO | errno.ENOSYS)
    program = [(_LOAD, 0, 0, _ARCH_OFFSET), (_IF_EQUAL, 1, 0, architecture.audit_arch), refuse]
    # The x32 calls and io_uring are other ways to a socket.
    program += [(_LOAD, 0, 0, _NUMBER_OFFSET), (_IF_AT_LEAST, 0, 1, _FIRST_X32_NUMBER), refuse]
    program += [(_IF_EQUAL, 0, 1, architecture.numbers["io_uring_setup"]), refuse]
    for name in TRAPPED:
        program += [(_IF_EQUAL, 0, 1, architecture.numbers[name]), (_RETURN, 0, 0, SECCOMP_RET_USER_NOTIF)]
    return [*program, (_RETURN, 0, 0, SECCOMP_RET_ALLOW)]


class SystemCall(NamedTuple):
    id: int
    name: str
    fd: int
    arguments: list[int]  # those after the descriptor


class TrappedProcess:
    """The answering side. A call whose thread is interrupted or killed vanishes, and methods then raise ENOENT."""

    def __init__(self, notifications: int, memory: int) -> None:
        self.notifications, self._memory = notifications, memory
        self._names = {number: name for name, number in ARCHITECTURES[platform.machine()].numbers.items()}

    def next_call(self) -> SystemCall | None:
        """Never waits. Raises EOFError once the process is gone."""
        poller = select.poll()
        poller.register(self.notifications, select.POLLIN)
        events = dict(poller.poll(0)).get(self.notifications, 0)
        if events & select.POLLHUP:
            raise EOFError
        if not events & select.POLLIN:
            return None
        notification = bytearray(_NOTIFICATION.size)
        try:
            fcntl.ioctl(self.notifications, SECCOMP_IOCTL_NOTIF_RECV, notification)
        except (FileNotFoundError, InterruptedError):
            return None
        call_id, number, fd, *arguments = _NOTIFICATION.unpack(notification)
        return SystemCall(call_id, self._names[number], ctypes.c_int(fd).value, arguments)

    def read(self, pointer: int, length: int) -> bytes:
        return os.pread(self._memory, length, pointer)

    def write(self, pointer: int, data: bytes) -> None:
        os.pwrite(self._memory, data, pointer)

    def add_socket(self, call: SystemCall, ours: socket.socket) -> int:
        """Give the process a descriptor of our socket, and return its number there."""
        return self._add_fd(call, ours, flags=0, number=0)

    def replace_socket(self, call: SystemCall, ours: socket.socket) -> None:
        """Make the descriptor that the call names stand for our socket."""
        self._add_fd(call, ours, flags=SECCOMP_ADDFD_FLAG_SETFD, number=call.fd)

    def succeed(self, call: SystemCall, result: int = 0) -> None:
        self._respond(call, result, 0, 0)

    def fail(self, call: SystemCall, error: int) -> None:
        self._respond(call, 0, -error, 0)

    def let_through(self, call: SystemCall) -> None:
        self._respond(call, 0, 0, SECCOMP_USER_NOTIF_FLAG_CONTINUE)

    def _add_fd(self, call: SystemCall, ours: socket.socket, *, flags: int, number: int) -> int:
        request = bytearray(_ADD_FD.pack(call.id, flags, ours.fileno(), number, os.O_CLOEXEC))
        return int(fcntl.ioctl(self.notifications, SECCOMP_IOCTL_NOTIF_ADDFD, request))

    def _respond(self, call: SystemCall, result: int, error: int, flags: int) -> None:
        response = bytearray(_RESPONSE.pack(call.id, result, error, flags))
        with suppress(FileNotFoundError):
            fcntl.ioctl(self.notifications, SECCOMP_IOCTL_NOTIF_SEND, response)
