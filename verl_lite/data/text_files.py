"""Streams the rows of JSON and delimited text files, moving `place` along. Blanks count toward the next row's size."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import chain
from typing import TextIO

from verl_lite.data.records import TOO_LARGE, BadRow, Place, Record, logger, plain_name, preview
from verl_lite.data.text import check_text

CHUNK_CHARS = 1 << 18
HEADER_SEARCH_LINES = 50
MIN_LINE_CHARS = 8  # A table's shorter lines count as this long, so that millions of them are soon refused.
QUOTING = 'quote the whole cell, and write a quote inside it as ""'
NOT_A_GAP = re.compile(r"[^\s,\ufeff]|\Z")  # Files joined with `cat` have byte-order marks between their rows.
csv.field_size_limit(2**31 - 1)  # Whole rows are measured instead.


def read_json(file: TextIO, place: Place, max_chars: int) -> Iterator[Record]:
    decoder = json.JSONDecoder()
    in_array = False
    gap_chars = 0
    place.line = 1
    text = file.read(CHUNK_CHARS)
    # `start` and `end` are the span in `text` of the last thing that was read.
    start = 0
    end = 0
    while text:
        mark = NOT_A_GAP.search(text, end)
        assert mark is not None  # The pattern also matches the end of the text.
        place.line += text.count("\n", start, mark.start())
        start, end = mark.span()
        if mark[0] == "{":
            try:
                record, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                text = _extend_row(text[start:], file, error, max_chars, in_array)
                start = 0
                end = 0
                continue
            check_text(text[start:end], place)
            yield record
            gap_chars = 0
        elif mark[0] == ("]" if in_array else "["):
            in_array = not in_array
        elif mark[0]:
            raise BadRow(f'a JSON object such as {{"prompt": ...}} is expected, not {preview(text[start:])}')
        else:
            gap_chars += len(text) - mark.pos
            if gap_chars > max_chars:
                raise BadRow(TOO_LARGE)
            text = file.read(CHUNK_CHARS)
            start = 0
            end = 0
    if in_array:
        raise BadRow("the file ends before its array is closed; it may be cut short")


def _extend_row(row: str, file: TextIO, error: json.JSONDecodeError, max_chars: int, in_array: bool) -> str:
    """Doubles what is held of a row that did not decode, unless more text cannot mend it."""
    unfinished = error.msg.startswith("Unterminated") or error.pos > len(error.doc) - len("-Infinity")
    wanted_chars = max(CHUNK_CHARS, min(len(row), max_chars - len(row)))
    more = file.read(wanted_chars) if unfinished else ""
    if not more:
        near = error.doc[max(0, error.pos - 30) : error.pos + 30]
        raise BadRow(f"it is not valid JSON: {error.msg.removesuffix(' at')} near {preview(near)}")
    rest_of_line = "" if in_array else file.readline(max_chars + 1)  # An endless line is refused before it is parsed.
    if len(row) > max_chars or ("\n" not in more and len(rest_of_line) > max_chars):
        raise BadRow(TOO_LARGE)
    return row + more + rest_of_line


def read_table(file: TextIO, place: Place, max_chars: int, usual_separator: str, prompt_key: str) -> Iterator[Record]:
    row_chars = 0

    def measured(line: str) -> str:
        nonlocal row_chars
        row_chars += max(len(line), MIN_LINE_CHARS)
        if row_chars > max_chars:
            raise BadRow(TOO_LARGE)
        return line.removeprefix("\ufeff")  # Joined files repeat their byte-order mark and their header.

    lines = iter(lambda: file.readline(max_chars + 1), "")
    top = []
    for line in lines:
        top.append(line.removeprefix("\ufeff"))
        if len(top) == HEADER_SEARCH_LINES or sum(map(len, top)) >= CHUNK_CHARS:
            break
    if not any(line.strip() for line in top):
        return
    header_line, separator, names = _find_header([line[:CHUNK_CHARS] for line in top], usual_separator, prompt_key)
    header = top[header_line - 1]
    prompt = plain_name(prompt_key)
    line_end = header[len(header.rstrip("\r\n")) :]
    body = map(measured, chain(top[header_line:], lines))
    rows = csv.reader(body, delimiter=separator, skipinitialspace=f"{separator} " in header, strict=True)
    place.line = header_line + 1
    warn_once = cache(logger.warning)
    try:
        for cells in rows:
            text = separator.join(cells)
            check_text(text, place)
            if line_end != "\n" and line_end in text:  # Git and editors convert line ends inside cells too.
                cells = [cell.replace(line_end, "\n") for cell in cells]
                warn_once(f"{place.file} has {line_end!r} inside cells, which is read as '\\n'. JSONL would keep it.")
            stripped = [cell.strip() for cell in cells]
            if any(stripped) and stripped != names:
                _check_cells(cells, names, separator)
                if separator == "\t" and len(names) == 1 and "\n" in text:
                    warn_once(f"{place.file} has quotes that join lines into one prompt. If they are text, {QUOTING}.")
                # Spaces around a prompt change its tokens and may be meant. Around other cells they are padding.
                pairs = [(name, cell) for name, cell in zip(names, cells, strict=False) if name]
                yield {name: cell if plain_name(name) == prompt else cell.strip(" \t\xa0") for name, cell in pairs}
                row_chars = 0
            place.line = header_line + rows.line_num + 1
    except csv.Error as error:
        raise BadRow(f"its quotes do not pair up ({error}); {QUOTING}") from None


def _find_header(top: list[str], usual_separator: str, prompt_key: str) -> tuple[int, str, list[str]]:
    """The number of the line that names the prompt column, its separator, and the names."""
    header: tuple[int, str, list[str]] = (0, usual_separator, [])
    for number, line in enumerate(top, start=1):
        for separator in (usual_separator, ",", ";", "\t", "|"):
            names = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
            if len(names) > len(header[2]) and plain_name(prompt_key) in map(plain_name, names):
                # A title may be the word "Prompt" too, so a wider line wins if the next row is as wide.
                next_row = next(filter(None, csv.reader(top[number:], delimiter=separator)), [])
                if header[0] in (0, number) or len(next_row) == len(names):
                    header = number, separator, names
        if 0 < header[0] < number and any(character.isalnum() for character in line):
            break
    if not header[0]:
        raise BadRow(
            f"none of the first {HEADER_SEARCH_LINES} lines is a header with a column {prompt_key!r}; the "
            f"file starts with {preview(''.join(top).strip())}. Set data.prompt_key to the column of prompts. "
            "To fine-tune, set data.response_key too, or else data.messages_key"
        )
    repeated = [name for name, count in Counter(header[2]).items() if name and count > 1]
    if repeated:
        raise BadRow(f"the header names {repeated[0]!r} twice; rename one")
    return header


def _check_cells(cells: list[str], names: list[str], separator: str) -> None:
    if any(names[len(cells) :]) or any(cell.strip() for cell in cells[len(names) :]):
        raise BadRow(
            f"it has {len(cells)} cells and the header has {len(names)}; "
            f"a cell that holds {separator!r} or a line break needs quotes around it"
        )
    # Many programs write TSV with no quoting, where a quote at the start of a cell is only text.
    tabs = [line.count("\t") for line in "\t".join(cells).split("\n") if line.strip()] if separator == "\t" else []
    if len(tabs) > 1 and tabs[0] == tabs[-1] == len(names) - 1 > 0:
        raise BadRow(f"two quotes join {len(tabs)} lines that look like whole rows; {QUOTING}, or save it as JSONL")
