"""Parses, renders and tokenizes rows in batches. One batch is tokenized while the next is read."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from verl_lite.config.schema import DataConfig
from verl_lite.data.records import BadRow, Place, Record
from verl_lite.data.rows import Row, parse_row
from verl_lite.data.tokenize import PromptEncoder
from verl_lite.errors import DataError

Records = Iterable[tuple[Place, Record]]
BATCH_ROWS = 512
BATCH_CHARS = 500_000
BATCHES_AHEAD = 2


class RenderedRow(NamedTuple):
    place: Place
    row: Row
    text: str


class TokenizedRow(NamedTuple):
    place: Place
    row: Row
    ids: list[int]


def tokenized_rows(records: Records, config: DataConfig, encoder: PromptEncoder) -> Generator[TokenizedRow, None, None]:
    """Each row with its token ids, in order. A tokenizer releases the GIL, so it gets a thread of its own."""
    # A user's dataset class has the tokenizer too, and two threads must not use it at once.
    batches_ahead = 0 if config.custom_cls.path else BATCHES_AHEAD
    pending: deque[Future[list[TokenizedRow]]] = deque()
    bad_row = None
    with ThreadPoolExecutor(1, "tokenizer") as thread:
        try:
            for batch in _rendered_batches(records, config, encoder):
                pending.append(thread.submit(_tokenize, batch, encoder))
                if len(pending) > batches_ahead:
                    yield from pending.popleft().result()
        except DataError as error:
            bad_row = error  # The pending rows come before it, and a mistake in them must be reported first.
        for future in pending:
            yield from future.result()
    if bad_row:
        raise bad_row


def _rendered_batches(records: Records, config: DataConfig, encoder: PromptEncoder) -> Iterator[list[RenderedRow]]:
    batch = []
    chars = 0
    for place, record in records:
        try:
            row = parse_row(record, config, place.folder)
            text = encoder.render(row)
            encoder.check_history(row, text)
        except BadRow as error:
            raise DataError(f"{place}: {error}.") from None
        batch.append(RenderedRow(place, row, text))
        chars += len(text)
        if len(batch) == BATCH_ROWS or chars >= BATCH_CHARS:
            yield batch
            batch = []
            chars = 0
    if batch:
        yield batch


def _tokenize(batch: list[RenderedRow], encoder: PromptEncoder) -> list[TokenizedRow]:
    encoded = encoder.tokenize([rendered.text for rendered in batch])
    return [TokenizedRow(rendered.place, rendered.row, ids) for rendered, ids in zip(batch, encoded, strict=True)]
