"""A bar on a terminal, and a plain line now and then in a log."""

import logging
import sys
import time
from contextlib import suppress
from typing import Self

from tqdm import tqdm

log = logging.getLogger(__name__)

LOG_EVERY_SECONDS = 30


class Progress:
    def __init__(self, label: str, total: int, unit: str, done: int = 0) -> None:
        self.done = done
        self._label, self._total, self._unit = label, total, unit
        self._logged_at = time.monotonic()
        self.is_bar = sys.stderr.isatty()
        self._bar = None
        if self.is_bar:
            self._bar = tqdm(
                desc=label, total=total, initial=done, unit=unit, unit_scale=unit == "B", dynamic_ncols=True
            )

    def reach(self, done: int, status: str = "", always_log: bool = False) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(done - self.done)
        elif always_log or time.monotonic() - self._logged_at >= LOG_EVERY_SECONDS:
            self._logged_at = time.monotonic()
            amount = f"{done / self._total:.0%}" if self._unit == "B" else f"{self._unit} {done}/{self._total}"
            log.info("  ".join(filter(None, [self._label, amount, status])))
        self.done = done

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class AboveTheBar(logging.Handler):
    """Writes messages to standard error without tearing a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        with suppress(OSError):  # the log may lie on a disk that is full
            tqdm.write(prefix + self.format(record), file=sys.stderr)
            sys.stderr.flush()


def show_messages(shown: bool = True) -> None:
    logger = logging.getLogger("pretrain")
    logger.handlers, logger.propagate = [AboveTheBar()], False
    logger.setLevel(logging.INFO if shown else logging.ERROR)
    # transformers imports torchao wherever it is installed, which then warns of kernels that we never call.
    logging.getLogger("torchao").setLevel(logging.ERROR)
    logging.getLogger("torch.utils._pytree").disabled = True
