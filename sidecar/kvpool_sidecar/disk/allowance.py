"""Keep a disk's writes to a mean rate, while peaks go at full speed. The caller passes the time, in seconds.

This is a token bucket that holds a day's writes. Once it is empty, it stays shut until a good part is back: a trickle
would leave a few blocks of each prompt on the disk, and a prompt with gaps is of no use.
"""

from kvpool_common.api.defaults import DAY_SECONDS

_REFILL_SECONDS = 600


class Allowance:
    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._debt = self._debt_at = self._shut_until = 0.0

    def debt(self, now: float) -> float:
        """Return the bytes that the rate has not made up for."""
        return max(0.0, self._debt - self._rate * (now - self._debt_at))

    def inherit(self, debt: int, *, at: float, now: float) -> None:
        """Carry on from an earlier sidecar, or each restart would bring a day's writes."""
        left = min(debt - self._rate * max(0.0, now - at), self._rate * DAY_SECONDS)
        self._debt, self._debt_at = max(left, self.debt(now)), now

    def is_used_up(self, now: float) -> bool:
        return now < self._shut_until

    def admit(self, blocks: int, slot_bytes: int, now: float) -> int:
        """Return how many of them may be written."""
        if self.is_used_up(now):
            return 0
        allowed = max(0, int((self._rate * DAY_SECONDS - self.debt(now)) // slot_bytes))
        if allowed < blocks:
            self._shut_until = now + _REFILL_SECONDS
        return min(allowed, blocks)

    def spend(self, size: int, now: float) -> None:
        self._debt, self._debt_at = self.debt(now) + size, now
