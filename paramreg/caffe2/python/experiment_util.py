"""A trainer's log: a file of comma-separated figures, with a row for each call."""

import socket
import time
from collections.abc import Iterable, Mapping
from typing import Any


class ExternalLogger:
    """A base for further receivers. They define `set_runtime_args(dict)` and `log(dict)`."""


class ModelTrainerLog:
    """Writes `<expname>_<date>_<time>.log` in the current folder."""

    def __init__(
        self, expname: str, runtime_args: Any, external_loggers: Iterable[Any] | None = None
    ) -> None:
        self.experiment_id = f"{expname}_{time.strftime('%Y%m%d_%H%M%S')}"
        self.filename = f"{self.experiment_id}.log"
        self.external_loggers = list(external_loggers or ())
        self.start_time = self.last_time = time.time()
        self.last_input_count = 0
        self.headers: list[str] | None = None
        self.logstr(f"# {runtime_args}")
        for logger in self.external_loggers:
            given = runtime_args if isinstance(runtime_args, dict) else vars(runtime_args)
            own = {"experiment_id": self.experiment_id, "hostname": socket.gethostname()}
            logger.set_runtime_args(given | own)

    def logstr(self, text: str) -> None:
        """Append a line."""
        with open(self.filename, "a", encoding="utf-8") as file:
            print(text, file=file)

    def log(self, input_count: int, batch_count: int, additional_values: Mapping[str, Any]) -> None:
        """Append a row: times, the counts so far, the speed since the last row, and the values."""
        now = time.time()
        seconds, inputs = now - self.last_time, input_count - self.last_input_count
        self.last_time, self.last_input_count = now, input_count
        row = {
            "time_spent": seconds,
            "cumulative_time_spent": now - self.start_time,
            "input_count": inputs,
            "cumulative_input_count": input_count,
            "cumulative_batch_count": batch_count,
            "inputs_per_sec": inputs / seconds if seconds else 0.0,
        } | dict(sorted(additional_values.items()))
        if self.headers is None:
            self.headers = list(row)
            self.logstr(",".join(row))
        self.logstr(",".join(map(str, row.values())))
        for logger in self.external_loggers:
            logger.log(row)
