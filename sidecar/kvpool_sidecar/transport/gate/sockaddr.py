"""Socket addresses as the kernel lays them out, and as Python's sockets take them. No I/O."""

import socket
import struct
from typing import NamedTuple, Self

from kvpool_common.address import Address

_FAMILY = struct.Struct("H")
_IPV4 = struct.Struct("!H4s8x")  # struct sockaddr_in, after the family
_IPV6 = struct.Struct("!H4x16s")  # struct sockaddr_in6, between the family and the scope
_SCOPE = struct.Struct("I")

MAX_BYTES = 128  # struct sockaddr_storage


class SocketAddress(NamedTuple):
    host: str
    port: int
    scope: int = 0  # the interface of a link-local address

    @classmethod
    def unpack(cls, packed: bytes) -> Self | None:
        """Return None for a family other than IPv4 and IPv6."""
        packed = packed.ljust(MAX_BYTES, b"\0")
        (family,) = _FAMILY.unpack_from(packed)
        if family == socket.AF_INET:
            port, ip = _IPV4.unpack_from(packed, _FAMILY.size)
            return cls(socket.inet_ntop(family, ip), port)
        if family == socket.AF_INET6:
            port, ip = _IPV6.unpack_from(packed, _FAMILY.size)
            return cls(socket.inet_ntop(family, ip), port, *_SCOPE.unpack_from(packed, _FAMILY.size + _IPV6.size))
        return None

    @classmethod
    def from_python(cls, address: tuple[str, int] | tuple[str, int, int, int]) -> Self:
        return cls(address[0], address[1], *address[3:])

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    @property
    def public(self) -> Address:
        """As other machines know it."""
        return Address(self.host, self.port)

    def to_python(self) -> tuple[str, int] | tuple[str, int, int, int]:
        return (self.host, self.port, 0, self.scope) if self.family == socket.AF_INET6 else (self.host, self.port)

    def pack(self) -> bytes:
        ip = socket.inet_pton(self.family, self.host)
        if self.family == socket.AF_INET6:
            return _FAMILY.pack(self.family) + _IPV6.pack(self.port, ip) + _SCOPE.pack(self.scope)
        return _FAMILY.pack(self.family) + _IPV4.pack(self.port, ip)
