"""The pool's token. Its file is read at each use, since Kubernetes may fill or replace it at any time."""

import hmac
import logging
import os
from pathlib import Path

from kvpool_common.address import Address
from kvpool_common.auth.socket_owner import user_at
from kvpool_common.descriptors import note_if_shortage
from kvpool_common.errors import StartupError

PROOF_BYTES = 32
NO_TOKEN = ""  # no file is named

_MISSING = "The file that --token-file names is missing, empty or not one line of ASCII. Put the pool's token there."
_NEEDED = "This daemon listens off loopback but has no token. Give it one with --token-file."
_OTHER_USER = (
    "With no token, a daemon trusts only its own user and root. Run as that user, or give all daemons a --token-file."
)
_WRONG = "The pool's token is missing or wrong. Send it as `Authorization: Bearer TOKEN`, or set --token-file."


class NotAllowed(PermissionError):
    """Says why a call is refused."""


class Token:
    def __init__(self, path: Path | None) -> None:
        self._path, self._was_missing = path, False
        try:
            token = self._read()
        except (OSError, UnicodeError) as error:
            raise StartupError(f"Cannot read --token-file {path}: {error}. Name a readable UTF-8 text file.") from error
        if not _is_one_line_of_ascii(token):
            raise StartupError(f"--token-file {path} must hold one line of ASCII. Use `openssl rand -hex 32`.")

    def current(self) -> str | None:
        """Return None while the named file holds no token. Nobody is trusted then."""
        if self._path is None:
            return NO_TOKEN
        try:
            token = self._read()
        except (PermissionError, IsADirectoryError, NotADirectoryError, UnicodeError):
            token = ""
        is_missing = not (token and _is_one_line_of_ascii(token))
        if is_missing != self._was_missing:
            self._was_missing = is_missing
            if is_missing:
                logging.warning("Refusing all gRPC calls and POSTs while %s holds no token.", self._path)
            else:
                logging.info("Read the token from %s.", self._path)
        return None if is_missing else token

    def is_still(self, token: str) -> bool:
        try:
            return self.current() == token
        except OSError:  # out of descriptors, which is no news about the token
            return True

    def to_offer(self) -> str:
        """Return the token for this daemon's own calls. Raises NotAllowed while there is none to be had."""
        try:
            token = self.current()
        except OSError as error:
            note_if_shortage(error)
            raise NotAllowed(f"Cannot read --token-file for now: {error.strerror}.") from error
        if token is None:
            raise NotAllowed(_MISSING)
        return token

    def required(self, served_on: Address) -> str:
        """Return the token that callers at this address must have. Raises NotAllowed if nobody may call."""
        token = self.to_offer()
        if token == NO_TOKEN and not served_on.is_loopback:
            raise NotAllowed(_NEEDED)
        return token

    def required_of(self, caller: Address, served_on: Address) -> str:
        """As `required`, but with no token it also raises NotAllowed if the caller is another user."""
        token = self.required(served_on)
        if token == NO_TOKEN:
            loopback = "::1" if ":" in caller.host else "127.0.0.1"
            check_user(caller, served_on._replace(host=loopback) if served_on.host == "localhost" else served_on)
        return token

    def _read(self) -> str:
        try:
            return self._path.read_text(encoding="utf-8-sig").strip() if self._path else NO_TOKEN
        except FileNotFoundError:
            return ""


def check_bearer(authorization: str | bytes | None, token: str) -> None:
    if token == NO_TOKEN:
        return
    scheme, _, offered = (authorization if isinstance(authorization, str) else "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(offered.strip().encode(), token.encode()):
        raise NotAllowed(_WRONG)


def check_user(there: Address, here: Address) -> None:
    """Stands in for the token where there is none, since every user of a machine can reach loopback."""
    if user_at(there, connected_to=here) not in (os.geteuid(), 0):
        raise NotAllowed(_OTHER_USER)


def prove(token: str, *parts: bytes) -> bytes:
    """Return what only a holder of the token can compute from these parts, and does not give the token away."""
    return hmac.digest(token.encode(), b"".join(len(part).to_bytes(8) + part for part in parts), "sha256")


def _is_one_line_of_ascii(text: str) -> bool:
    return text.isascii() and text.isprintable()
