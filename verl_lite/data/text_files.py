"""Streams the rows of JSON and delimited text files, each with the line on which it starts."""

import codecs
import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from verl_lite.data.records import MAX_ROW_CHARS, TOO_DEEP, TOO_LARGE, BadRow, Record, plain_name, preview

HEADER_SEARCH_LINES = 50
CHUNK_CHARS = 1 << 18
UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
NOT_A_GAP = re.compile(r"[^\s,\ufeff]")  # Files joined with `cat` have byte-order marks between their rows.


def open_text(path: Path) -> TextIO:
    """Bytes that do not decode are let through, so that the row that holds them can be named."""
    with path.open("rb") as file:
        start = file.read(4)
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        encoding = "utf-32"
    elif start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        encoding = "utf-16"
    elif 0 in start[:2]:
        encoding = "utf-16-be" if start[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    return path.open(encoding=encoding, errors="surrogateescape")


def check_text(text: str) -> None:
    if len(text) > MAX_ROW_CHARS:
        raise BadRow(TOO_LARGE)
    if not text.isascii() and (found := UNDECODED_BYTE.search(text)):
        # Legacy code pages cannot be told apart, and a wrong guess would train on garbled text.
        raise BadRow(f"the byte 0x{ord(found[0]) - 0xDC00:02X} is not UTF-8; save the file as UTF-8")


class JsonReader:
    """JSON objects, one after another (JSONL) or in an array. `line` is where the current one starts."""

    def __init__(self, file: TextIO) -> None:
        self.line = 1
        self._file, self._text, self._at = file, "", 0
        self._decoder = json.JSONDecoder()

    def __iter__(self) -> Iterator[Record]:
        in_array = False
        while mark := self._next_mark():
            if mark == ("]" if in_array else "["):
                in_array = not in_array
                self._at += 1
            elif mark == "{":
                record, end = self._decode()
                check_text(self._text[self._at : end])
                yield record
                self._advance(end)
            else:
                found = self._text[self._at : self._at + 200].partition("\n")[0]
                raise BadRow(f'a JSON object such as {{"prompt": ...}} is expected, not {preview(found)}')
        if in_array:
            raise BadRow("the file ends before its array is closed; it may be cut short")

    def _next_mark(self) -> str:
        while not (found := NOT_A_GAP.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _decode(self) -> tuple[Record, int]:
        while True:
            try:
                return self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # The slack covers a literal or an escape that the end of the buffer cuts in two.
                ran_out = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if ran_out and len(self._text) - self._at > MAX_ROW_CHARS:
                    raise BadRow(TOO_LARGE) from None
                if not (ran_out and self._read_more()):
                    near = self._text[max(self._at, error.pos - 30) : error.pos + 30]
                    cause = error.msg.removesuffix(" at")
                    raise BadRow(f"it is not valid JSON: {cause} near {preview(near)}") from None
            except RecursionError:
                raise BadRow(TOO_DEEP) from None
            except ValueError as error:
                raise BadRow(f"it is not valid JSON: {error}") from None

    def _read_more(self) -> bool:
        """Doubles what is held of an unfinished row, so that decoding it again stays linear."""
        more = self._file.read(max(CHUNK_CHARS, len(self._text) - self._at))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to


class TableReader:
    """CSV or TSV. Cells stay text. The header is the line that names the prompt column, and shows the separator."""

    def __init__(self, file: TextIO, separator: str, prompt_key: str) -> None:
        self.line = 1
        self._file, self._prompt_key = file, prompt_key
        self._separators = dict.fromkeys([separator, ",", ";", "\t", "|"])
        self._row_chars = 0
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS + 1))

    def __iter__(self) -> Iterator[Record]:
        top = list(islice(self._read_lines(), HEADER_SEARCH_LINES))
        if not any(line.strip() for line in top):
            return
        names, dialect = self._find_header(top)
        header_line = self.line
        rows = csv.reader(self._within_limit(chain(top[header_line:], self._read_lines())), strict=True, **dialect)
        self.line += 1
        try:
            for cells in rows:
                check_text("".join(cells))
                stripped = [cell.strip() for cell in cells]
                if any(stripped) and stripped != names:  # Joined files repeat their header.
                    yield self._record(names, cells, dialect["delimiter"])
                self.line, self._row_chars = header_line + rows.line_num + 1, 0
        except csv.Error as error:
            fix = 'quote the whole cell, and write a quote inside it as ""'
            raise BadRow(f"its quotes do not pair up ({error}); {fix}") from None

    def _read_lines(self) -> Iterator[str]:
        while line := self._file.readline(MAX_ROW_CHARS + 1):
            yield line.removeprefix("\ufeff")
            if len(line) > MAX_ROW_CHARS:
                return  # `_within_limit` refuses it, so the rest need not be read.

    def _within_limit(self, lines: Iterator[str]) -> Iterator[str]:
        for line in lines:
            self._row_chars += len(line)
            if self._row_chars > MAX_ROW_CHARS:
                raise BadRow(TOO_LARGE)
            yield line

    def _find_header(self, top: list[str]) -> tuple[list[str], dict[str, Any]]:
        names: list[str] = []
        for number, line in enumerate(top, start=1):
            splits = [(separator, self._as_header(line, separator)) for separator in self._separators]
            separator, cells = max(splits, key=lambda split: len(split[1]))
            if len(cells) > len(names):  # A title may be the word "Prompt" too, so the wider line wins.
                self.line, names = number, cells
                dialect = {"delimiter": separator, "skipinitialspace": f"{separator} " in line}
            elif names and any(character.isalnum() for character in line):
                break
        if not names:
            raise BadRow(
                f"none of the first {HEADER_SEARCH_LINES} lines is a header with a column {self._prompt_key!r}; the "
                f"file starts with {preview(''.join(top).strip())}. Set data.prompt_key to the column of prompts"
            )
        if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
            raise BadRow(f"the header names {repeated[0]!r} twice; rename one")
        return names, dialect

    def _as_header(self, line: str, separator: str) -> list[str]:
        cells = next(csv.reader([line[:CHUNK_CHARS]], delimiter=separator, skipinitialspace=True))
        names = [cell.strip() for cell in cells]
        return names if plain_name(self._prompt_key) in map(plain_name, names) else []

    def _record(self, names: list[str], cells: list[str], separator: str) -> Record:
        if any(names[len(cells) :]) or any(cell.strip() for cell in cells[len(names) :]):
            raise BadRow(
                f"it has {len(cells)} cells and the header has {len(names)}; "
                f"a cell that holds {separator!r} or a line break needs quotes around it"
            )
        # Spaces around a prompt change its tokens and may be meant. Around other cells they are padding.
        prompt = plain_name(self._prompt_key)
        pairs = zip(names, cells, strict=False)
        return {name: cell if plain_name(name) == prompt else cell.strip(" \t\xa0") for name, cell in pairs if name}
