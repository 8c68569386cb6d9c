"""One file of checksummed frames, shared between processes under a lock.

A frame is a header, then payloads, then metadata that says what they are. Frames are only ever added,
each with one fsync before the next begins, so a crash can tear only the last. Payloads may later be
overwritten with zeros; a reference to one carries its own checksum, checked when it is read.
"""

import errno
import fcntl
import mmap
import os
import struct
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from zlib import crc32

from foldline.adapters.logs.urls import require_known_format
from foldline.kernel.errors import LogDamaged, LogError, LogUnavailable
from foldline.kernel.log import FORMAT

_SIGNATURE = b"foldline journal, format "
_PREAMBLE = 64
_CURRENT = (b"%s%d" % (_SIGNATURE, FORMAT)).ljust(_PREAMBLE - 1) + b"\n"
_MAGIC = b"\xf0\x1d\x11\xe9"
# The magic, the frame's own offset, the size and checksum of its payloads, and those of its metadata.
_FIELDS = struct.Struct("<4sQQIII")
_HEADER = _FIELDS.size + 4  # and a checksum of those
_REFERENCE = struct.Struct("<QII")  # offset, size, checksum
_SECTOR = 512
_BLOCK = 2**20
_LOCK_SECONDS = 10
_FULL_SYNC: int | None = getattr(fcntl, "F_FULLFSYNC", None)  # on macOS, fsync stops at the drive's cache


def size_of(reference: bytes) -> int:
    size: int = _REFERENCE.unpack(reference)[1]
    return size


class Frame:
    """A frame being put together, to go at `offset`."""

    def __init__(self, offset: int) -> None:
        self.offset = offset
        self.payloads: list[bytes] = []
        self._end = offset + _HEADER

    def add(self, payload: bytes) -> bytes:
        """Give the reference by which the payload can be read once the frame is written."""
        reference = _REFERENCE.pack(self._end, len(payload), crc32(payload))
        self.payloads.append(payload)
        self._end += len(payload)
        return reference

    def keep(self, count: int) -> None:
        """Take back all but the first `count` payloads."""
        self._end -= sum(map(len, self.payloads[count:]))
        del self.payloads[count:]


class Journal:
    """Not for use by two threads at once. All but `lock` and `close` need the lock."""

    def __init__(self, path: Path, *, create: bool) -> None:
        self.path = path
        self.end = _PREAMBLE  # of the frames read or written so far
        self.size = 0
        self.format = FORMAT
        self._reached = _PREAMBLE  # the furthest `end` before a rewind
        self._writable = True
        self._fd = -1
        if create:
            _make_folder(path.parent)
        self._open(os.O_CREAT if create else 0)
        try:
            self.lock()
            self.check_preamble(create)
            self.unlock()
        except BaseException:
            self.close()
            raise

    def _open(self, flags: int = 0) -> None:
        try:
            self._fd = os.open(self.path, os.O_RDWR | flags, 0o660)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EROFS) or not self.path.exists():
                raise
            self._fd, self._writable = os.open(self.path, os.O_RDONLY), False

    def check_preamble(self, create: bool) -> None:
        found = os.pread(self._fd, _PREAMBLE, 0)
        version = found.removeprefix(_SIGNATURE).strip()
        if self.size <= _PREAMBLE and found != _CURRENT and _CURRENT.startswith(found.rstrip(b"\0")):
            if not create:
                raise FileNotFoundError(self.path)
            self.write_preamble()
            _sync_folder(self.path.parent)
        elif not found.startswith(_SIGNATURE) or not version.isdigit():
            raise LogDamaged(f"{self.path} does not begin as a log does; it was left as it is")
        else:
            self.format = int(version)
            require_known_format(self.format, self.path.parent.as_uri())

    def write_preamble(self) -> None:
        self._write(_CURRENT, 0)
        _sync(self._fd)
        self.format = FORMAT

    def lock(self) -> None:
        if self._fd < 0:
            self._open()
        deadline = None
        while True:
            try:
                fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                deadline = deadline or time.monotonic() + _LOCK_SECONDS
                if time.monotonic() > deadline:
                    raise LogUnavailable(
                        f"another process has held {self.path} for {_LOCK_SECONDS} s"
                    ) from None
                time.sleep(0.0005)
        status = os.fstat(self._fd)
        self.size = status.st_size
        if not status.st_nlink:
            raise LogError(f"{self.path} was deleted or replaced while it was open")

    def unlock(self) -> None:
        if self._fd >= 0:
            fcntl.flock(self._fd, fcntl.LOCK_UN)

    def close(self) -> None:
        """Give up the file; `lock` opens it again."""
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)

    def rewind(self) -> None:
        self._reached, self.end = max(self._reached, self.end), _PREAMBLE

    def unread(self) -> Iterator[bytes]:
        """The metadata of the frames past `end`."""
        if self.size < max(self._reached, self.end):
            raise LogDamaged(f"{self.path} was cut to {self.size} bytes: restore a backup")
        if self._writable and self.size > self.end:
            _sync(self._fd)  # a writer may have died between its write and its fsync
        while self.end < self.size:
            header = _parse(os.pread(self._fd, _HEADER, self.end), self.end)
            if header is None:
                return self._check_torn(self._resembles_frame() and not self._has_blank_sector())
            payload_size, payload_sum, metadata_size, metadata_sum = header
            start = self.end + _HEADER
            end = start + payload_size + metadata_size
            if end > self.size:
                return None
            metadata = os.pread(self._fd, metadata_size, start + payload_size)
            if crc32(metadata) != metadata_sum:
                return self._check_torn(end < self.size or not self._has_blank_sector())
            # A payload that was corrupt in another way is reported when it is read.
            if (
                end == self.size
                and self._checksum(start, payload_size) != payload_sum
                and self._has_blank_sector()
            ):
                return None
            self.end = end
            yield metadata[:-1]
        return None

    def _check_torn(self, corrupt: bool) -> None:
        """What follows `end` is no frame. Leave it for the next write to drop, if a crash can explain it."""
        with mmap.mmap(self._fd, 0, access=mmap.ACCESS_READ) as content:
            at = self.end
            while not corrupt and (at := content.find(_MAGIC, at + 1)) >= 0:
                corrupt = _parse(content[at : at + _HEADER], at) is not None
        if corrupt:
            raise LogDamaged(
                f"{self.path} is damaged at byte {self.end}, and was left as it is: restore a backup"
            )

    def _resembles_frame(self) -> bool:
        header = os.pread(self._fd, _HEADER, self.end)
        if len(header) < _HEADER:
            return False
        magic, offset, *_ = _FIELDS.unpack_from(header)
        return bool(magic == _MAGIC or offset == self.end)

    def _has_blank_sector(self) -> bool:
        """After a power cut, the sectors of a write that had not reached the disk read as zeros."""
        for sector in range(self.end - self.end % _SECTOR, self.size, _SECTOR):
            start = max(sector, self.end)
            if not os.pread(self._fd, sector + _SECTOR - start, start).strip(b"\0"):
                return True
        return False

    def _checksum(self, offset: int, size: int) -> int:
        checksum = 0
        for start, length in _blocks(offset, size):
            checksum = crc32(os.pread(self._fd, length, start), checksum)
        return checksum

    def begin(self) -> Frame:
        if not self._writable:
            raise LogError(f"{self.path} is read-only for this process")
        return Frame(self.end)

    def commit(self, frame: Frame, metadata: bytes) -> None:
        payloads = b"".join(frame.payloads)
        metadata += b"\n"  # so that a frame's last sector is never blank
        fields = _FIELDS.pack(
            _MAGIC, frame.offset, len(payloads), crc32(payloads), len(metadata), crc32(metadata)
        )
        content = b"".join((fields, crc32(fields).to_bytes(4, "little"), payloads, metadata))
        if self.size > self.end:
            self._drop_tail()
        try:
            self._write(content, self.end)
            _sync(self._fd)
        except OSError as error:
            self._drop_tail()
            raise LogError(f"nothing was written to {self.path}: {error.strerror}") from None
        self.size = self.end = self.end + len(content)

    def _drop_tail(self) -> None:
        os.ftruncate(self._fd, self.end)
        _sync(self._fd)

    def read(self, reference: bytes) -> bytes | None:
        """The payload, or None if it is not what was written."""
        offset, size, checksum = _REFERENCE.unpack(reference)
        payload = os.pread(self._fd, size, offset)
        return payload if crc32(payload) == checksum else None

    def wipe(self, references: Iterable[bytes]) -> None:
        """Overwrite these payloads, as far as that has not been done."""
        if not self._writable:
            return
        for reference in references:
            offset, size, _ = _REFERENCE.unpack(reference)
            for start, length in _blocks(offset, size):
                if os.pread(self._fd, length, start) != (zeros := bytes(length)):
                    self._write(zeros, start)
        _sync(self._fd)

    def _write(self, content: bytes, offset: int) -> None:
        written = os.pwrite(self._fd, content, offset)
        while written < len(content):
            written += os.pwrite(self._fd, memoryview(content)[written:], offset + written)


def _parse(header: bytes, offset: int) -> list[int] | None:
    if len(header) < _HEADER or crc32(header[:-4]) != int.from_bytes(header[-4:], "little"):
        return None
    magic, own_offset, *fields = _FIELDS.unpack_from(header)
    return fields if magic == _MAGIC and own_offset == offset else None


def _blocks(offset: int, size: int) -> Iterator[tuple[int, int]]:
    for start in range(offset, offset + size, _BLOCK):
        yield start, min(_BLOCK, offset + size - start)


def _sync(fd: int) -> None:
    if _FULL_SYNC is None:
        os.fdatasync(fd)
    else:
        fcntl.fcntl(fd, _FULL_SYNC)


def _sync_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def _make_folder(folder: Path) -> None:
    if not folder.exists():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)
