"""The pool's token. Its file is read at each use, since Kubernetes may fill or replace it at any time."""

import hmac
from pathlib import Path

from kvpool_common.address import Address
from kvpool_common.errors import StartupError


class Token:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        try:
            token = self._read()
        except (OSError, UnicodeError) as error:
            raise StartupError(f"Cannot read --token-file {path}: {error}. Name a readable UTF-8 text file.") from error
        if not (token.isascii() and token.isprintable()):
            raise StartupError(f"--token-file {path} must hold one line of ASCII. Use `openssl rand -hex 32`.")

    def metadata(self) -> tuple[tuple[str, str], ...]:
        """Return what a gRPC call must carry."""
        token = self._read()
        return (("authorization", f"Bearer {token}"),) if token else ()

    def refusal(self, authorization: str | None, *, served_on: Address) -> str | None:
        """Return why a call with this Authorization header is refused, or None."""
        token = self._read()
        if not token:
            if served_on.is_loopback:
                return None
            return "This daemon listens off loopback but has no token yet. Give it one with --token-file."
        scheme, _, offered = (authorization or "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(offered.strip().encode(), token.encode()):
            return None
        return "The pool's token is missing or wrong. Send it as `Authorization: Bearer TOKEN`, or set --token-file."

    def _read(self) -> str:
        try:
            return self._path.read_text(encoding="utf-8-sig").strip() if self._path else ""
        except FileNotFoundError:
            return ""
