"""Work done in background threads and handed over in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")


def prefetch(
    work: Callable[[Task], Result], tasks: Iterable[Task], *, workers: int, depth: int, wait_on_close: bool = True
) -> Generator[Result, None, None]:
    """Like `map`, at most `depth` tasks ahead of the consumer. An error surfaces after all the results before it."""
    pool = ThreadPoolExecutor(workers)
    pending: deque[Future[Result]] = deque()
    remaining = iter(tasks)
    exhausted = False
    try:
        while pending or not exhausted:
            while not exhausted and len(pending) <= depth:
                try:
                    pending.append(pool.submit(work, next(remaining)))
                except StopIteration:
                    exhausted = True
                except Exception as error:
                    exhausted = True
                    pending.append(Future())
                    pending[-1].set_exception(error)
            if pending:
                yield pending.popleft().result()
    finally:
        pool.shutdown(wait=wait_on_close, cancel_futures=True)
