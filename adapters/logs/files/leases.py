"""Leases as empty files whose modification time is their end. They need no lock and no disk space."""

import contextlib
import os
import time
from pathlib import Path

from foldline.kernel.log import Lease

_FORGOTTEN_AFTER = 24 * 3600


class Leases:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _path(self, owner: str) -> Path:
        return self._folder / f"{owner.encode().hex()}.lease"

    def beat(self, owner: str, seconds: float) -> None:
        path = self._path(owner)
        if not seconds:
            path.unlink(missing_ok=True)
            return
        if not path.exists():
            self._folder.mkdir(exist_ok=True)
            self._sweep()
            path.touch()
        now = time.time_ns()
        os.utime(path, ns=(now, now + int(seconds * 1e9)))

    def lease(self, owner: str) -> Lease | None:
        try:
            return Lease(self._path(owner).stat().st_mtime_ns // 1000, time.time_ns() // 1000)
        except FileNotFoundError:
            return None

    def longest(self) -> float:
        """Seconds until no lease is live."""
        owners = (bytes.fromhex(path.stem).decode() for path in self._folder.glob("*.lease"))
        leases = filter(None, map(self.lease, owners))
        return max([0, *(lease.expires_at - lease.now for lease in leases)]) / 1e6

    def _sweep(self) -> None:
        for path in self._folder.glob("*.lease"):
            with contextlib.suppress(FileNotFoundError):  # another process swept it first
                if path.stat().st_mtime < time.time() - _FORGOTTEN_AFTER:
                    path.unlink()
