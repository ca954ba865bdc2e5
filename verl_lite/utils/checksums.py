"""A file's checksum, as a checkpoint's manifest writes it."""

import zlib
from pathlib import Path
from typing import Any

from verl_lite.utils.progress import report_progress


class Checksum:
    """A running checksum. As text, it is the size and the CRC-32, such as `1024:9a0b3c7d`."""

    def __init__(self) -> None:
        self._size = 0
        self._crc = 0

    def update(self, data: Any) -> None:
        self._size = self._size + memoryview(data).nbytes
        self._crc = zlib.crc32(data, self._crc)

    def __str__(self) -> str:
        return f"{self._size}:{self._crc:08x}"


def checksum_of(path: Path) -> str:
    checksum = Checksum()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum.update(block)
            report_progress()
    return str(checksum)


def size_in(checksum: str) -> int:
    return int(checksum.partition(":")[0])
