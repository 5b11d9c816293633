"""A host and a port, as flags and peers write them: HOST:PORT, with brackets round an IPv6 address."""

import ipaddress
from typing import NamedTuple
from urllib.parse import urlsplit


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        text = text.strip()
        try:
            parts = urlsplit(f"//{text}")
            if parts.hostname and parts.port and parts.netloc == text and "@" not in text:
                return cls(parts.hostname, parts.port)
        except ValueError:
            pass
        raise ValueError(f"{text!r} is not HOST:PORT. Write it like 127.0.0.1:7471, or [::1]:7471 for IPv6.")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        return self.host == "localhost" or any(ip.is_loopback for ip in self._ips())

    @property
    def is_wildcard(self) -> bool:
        return any(ip.is_unspecified for ip in self._ips())

    def _ips(self) -> list[ipaddress.IPv4Address | ipaddress.IPv6Address]:
        try:
            return [ipaddress.ip_address(self.host)]
        except ValueError:
            return []
