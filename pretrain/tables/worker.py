"""The thread that does the tables' work on the host, behind the training step."""

from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


class Worker:
    """Tasks run in the order of submission. After one fails, all later ones fail with its error and do nothing."""

    def __init__(self, initializer: Callable[[], None]) -> None:
        self._thread = ThreadPoolExecutor(1, "tables", initializer)
        self._last: Future[Any] = self._thread.submit(lambda: None)

    def submit(self, task: Callable[..., Result], *arguments: Any) -> Future[Result]:
        previous = self._last

        def run() -> Result:
            previous.result()
            return task(*arguments)

        self._last = future = self._thread.submit(run)
        return future

    def wait(self) -> None:
        """Returns when every task has finished, or raises the first error."""
        self._last.result()

    def drain(self, seconds: float) -> None:
        """For a caller that is already failing: it raises nothing, and gives up after `seconds`."""
        futures.wait([self._last], seconds)
