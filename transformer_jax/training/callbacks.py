"""A run's records, in `metrics.jsonl` and for TensorBoard."""

import json
import math
from pathlib import Path
from typing import Any

from transformer_jax.files import write_whole

METRICS = "metrics.jsonl"


class MetricsLog:
    """Appends to the records up to `step`. Later ones belong to updates that were lost and will be redone."""

    def __init__(self, folder: Path, step: int) -> None:
        import tensorboardX

        path = folder / METRICS
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        write_whole(
            path, b"".join(line for line in lines if line.endswith(b"}\n") and json.loads(line)["step"] <= step)
        )
        self._file = path.open("a")
        self._board = tensorboardX.SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1, flush_secs=10)

    def write(self, record: dict[str, Any]) -> None:
        # JSON has no NaN.
        record = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in record.items()}
        print(json.dumps(record), file=self._file, flush=True)
        for name, value in record.items():
            if name not in ("step", "time") and isinstance(value, int | float):
                self._board.add_scalar(name, value, record["step"])

    def close(self) -> None:
        self._file.close()
        self._board.close()
