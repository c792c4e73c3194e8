"""The rows of a Parquet file, a batch at a time."""

from collections.abc import Iterator
from typing import Any

from transformer_jax.data.readers.archives import as_plain_file, require_bounded_size
from transformer_jax.data.readers.records import record_pairs
from transformer_jax.data.readers.table_file import Place, TableFile

_BATCH_ROWS = 1024


def parquet_pairs(file: TableFile) -> Iterator[tuple[str, str]]:
    return record_pairs(file, _rows(file), file.columns)


def _rows(file: TableFile) -> Iterator[tuple[Place, Any]]:
    arrow, parquet = file.library("pyarrow"), file.library("pyarrow.parquet")
    with as_plain_file(file.path) as path:
        try:
            # Without a buffer, or with pre-buffering, a whole row group is read at once.
            with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as table:
                groups = map(table.metadata.row_group, range(table.num_row_groups))
                require_bounded_size((group.total_byte_size for group in groups), file.path)
                if len(set(names := table.schema_arrow.names)) < len(names):
                    raise file.fault(None, "two columns have one name; rename one")
                batches = table.iter_batches(_BATCH_ROWS, use_threads=False)
                rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
                yield from ((f"row {number}", row) for number, row in enumerate(rows, start=1))
        except (arrow.ArrowException, OSError, UnicodeDecodeError, KeyError) as error:
            reason = " ".join(str(error).split())
            raise file.fault(None, f"cannot be read as Parquet ({reason}); write or fetch it again") from error
