"""The little of 64-bit, little-endian ELF that bundling needs and patchelf lacks: symbol versions and bindings."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

DYNAMIC_SYMBOLS, VERSION_DEFINITIONS, VERSION_NEEDS = 11, 0x6FFFFFFD, 0x6FFFFFFE
WEAK, UNIQUE = 2, 10


@dataclass(frozen=True)
class Version:
    """A mention of a symbol version, with the offsets of its name and of the hash of that name."""

    name: str
    name_at: int
    hash_at: int


def elf_hash(name: bytes) -> int:
    value = 0
    for byte in name:
        value = (value << 4) + byte
        value = (value ^ (value >> 24 & 0xF0)) & 0x0FFFFFFF
    return value


class Elf:
    def __init__(self, path: Path) -> None:
        self.data = bytearray(path.read_bytes())
        if not self.data.startswith(b"\x7fELF\x02\x01"):
            raise ValueError(f"{path} is not a 64-bit, little-endian ELF file")

    def defined_versions(self) -> list[Version]:
        """Without the first, which is the file's own name."""
        start, _, strings, count = self._section(VERSION_DEFINITIONS)
        entries = list(self._chain(start, count, link_at=16))[1:]
        return [self._version(strings + self._word(at + self._word(at + 12)), at + 8) for at in entries]

    def needed_versions(self) -> list[Version]:
        start, _, strings, count = self._section(VERSION_NEEDS)
        return [
            self._version(strings + self._word(at + 8), at)
            for library in self._chain(start, count, link_at=12)
            for at in self._chain(library + self._word(library + 8), self._word(library) >> 16, link_at=12)
        ]

    def lower_versions(self, names: set[str]) -> None:
        """Renames these versions to lower case. That keeps their length, and suits names that share their ends."""
        for version in self.defined_versions() + self.needed_versions():
            if version.name in names:
                name = version.name.lower().encode()
                self.data[version.name_at : version.name_at + len(name)] = name
                struct.pack_into("<I", self.data, version.hash_at, elf_hash(name))

    def weaken_unique_symbols(self) -> None:
        """The loader keeps one of each unique symbol for the whole process, whatever its version or library."""
        start, size, _, _ = self._section(DYNAMIC_SYMBOLS)
        for at in range(start + 4, start + size, 24):
            if self.data[at] >> 4 == UNIQUE:
                self.data[at] = WEAK << 4 | self.data[at] & 0xF

    def _word(self, at: int) -> int:
        return int.from_bytes(self.data[at : at + 4], "little")

    def _version(self, name_at: int, hash_at: int) -> Version:
        return Version(self.data[name_at : self.data.index(0, name_at)].decode(), name_at, hash_at)

    def _chain(self, at: int, count: int, link_at: int) -> Iterator[int]:
        for _ in range(count):
            yield at
            at += self._word(at + link_at)

    def _section(self, wanted: int) -> tuple[int, int, int, int]:
        """The offset and size of the section of a type, the offset of its strings, and its count. Zeros if none."""
        table, entry_size, count = struct.unpack_from("<Q10xHH", self.data, 40)
        headers = [struct.unpack_from("<4xI16xQQII", self.data, table + index * entry_size) for index in range(count)]
        for kind, start, size, link, entries in headers:
            if kind == wanted:
                return start, size, headers[link][1], entries
        return 0, 0, 0, 0
