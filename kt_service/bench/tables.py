"""Times a model whose n-gram table is out of the page cache, against the same requests with their rows in it."""

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile, gettempdir
from typing import TYPE_CHECKING

import numpy as np

from kt_service import _engine
from kt_service.bench.report import positive_number
from kt_service.checkpoint.ngram_tables import NGramTable, rows_of
from kt_service.checkpoint.row_table import RowTable, random_rows
from kt_service.checkpoint.tensor_files import StoredTensor
from kt_service.checkpoint.weights import open_checkpoint
from kt_service.common.errors import StartError
from kt_service.common.settings import Settings

if TYPE_CHECKING:
    from kt_service.runner.worker.runner import Runner

TABLE_GIB = 20


def add_table_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--cold-table", action="store_true", help="also time it with no n-gram row in the page cache")
    parser.add_argument(
        "--table-gib",
        type=positive_number,
        default=TABLE_GIB,
        metavar="N",
        help=f"of the table that --cold-table writes to TMPDIR for random weights (default: {TABLE_GIB})",
    )


def check_tables(args: Namespace, folder: Path, settings: Settings) -> None:
    if args.cold_table and not open_checkpoint(folder, settings.load_format).tables:
        raise StartError("--cold-table needs a model with an n-gram table; drop it")


class TableReads:
    """Counts the reads that the page cache could not answer, which shows whether a round was really cold or warm."""

    def __init__(self, runner: "Runner", size: int) -> None:
        """A random table becomes a file of that size."""
        tables = runner.weights.checkpoint.tables
        if runner.ngrams.is_random:
            runner.ngrams.replace({layer: _on_disk(table, size) for layer, table in tables.items()})
        self._tables = [reader.table for reader in runner.ngrams.readers.values()]
        self._counts = {name: np.zeros(2, np.int64) for name in ("cold", "warm")}

    @contextmanager
    def counted(self, name: str) -> Iterator[None]:
        for table in self._tables if name == "cold" else ():
            table.evict()
        before = np.sum([table.counts for table in self._tables], 0)
        yield
        self._counts[name] += np.sum([table.counts for table in self._tables], 0) - before

    def take_shares(self) -> dict[str, float]:
        """Of the rounds since the last call."""
        counts, self._counts = self._counts, {name: np.zeros(2, np.int64) for name in self._counts}
        return {f"{name}_table_misses": round(float(misses / reads), 3) for name, (reads, misses) in counts.items()}


def _on_disk(table: NGramTable, size: int) -> _engine.NGramReader:
    """The file is deleted at once, and its room returns with the reader."""
    values = random_rows(table.config.row_width)
    copies = math.ceil(size / values.nbytes)
    try:
        with NamedTemporaryFile(prefix="kt-table-") as file:
            for _ in range(copies):
                file.write(values.view(np.uint8).data)
            file.flush()
            shape = copies * len(values), values.shape[1]
            tensor = StoredTensor("random rows", Path(file.name), "BF16", shape, 0, copies * values.nbytes)
            return replace(table, table=RowTable.repeating(tensor, rows_of(table.constants()))).open()
    except OSError as error:
        raise StartError(
            f"cannot write a table to {gettempdir()} ({error.strerror}); lower --table-gib, or set TMPDIR"
        ) from None
