"""Which user has the other end of a TCP connection on this machine. See sock_diag(7)."""

import ipaddress
import socket
import struct

from kvpool_common.address import Address

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_TCP_ESTABLISHED = 1
_NO_COOKIE = b"\xff" * 8

_HEADER = struct.Struct("IHH8x")  # nlmsghdr: length, type, flags
_REQUEST = struct.Struct("BB2xI")  # inet_diag_req_v2, up to its id: family, protocol, states
_SOCKET_ID = struct.Struct("!HH16s16s4x8s")  # inet_diag_sockid: both ports, both addresses, cookie
_ANSWER = struct.Struct("xB2x48x12xII")  # inet_diag_msg: state, uid, inode


def user_at(there: Address, *, connected_to: Address) -> int | None:
    """Return None if no process on this machine has that end open. Both hosts must be IP addresses."""
    theirs, ours = _ip(there), _ip(connected_to)
    family = socket.AF_INET if theirs.version == 4 else socket.AF_INET6
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << _TCP_ESTABLISHED)
    request += _SOCKET_ID.pack(there.port, connected_to.port, theirs.packed, ours.packed, _NO_COOKIE)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST) + request)
        answer = kernel.recv(4096)
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    state, user, inode = _ANSWER.unpack_from(answer, _HEADER.size)
    # The kernel may answer with a listener at that port, and it shows a socket that was closed as root's.
    return int(user) if state == _TCP_ESTABLISHED and inode else None


def _ip(address: Address) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    ip = ipaddress.ip_address(address.host)
    return getattr(ip, "ipv4_mapped", None) or ip
