"""Where a run is in its data, beyond what its count of tokens says."""

from collections.abc import Sequence

from pretrain.common.json_files import Stored
from pretrain.data.history import DataHistory

# First and last batches. They may overlap, and be in any order.
Ranges = Sequence[Sequence[int]]


class DataPlace(Stored):
    # Of the last step.
    phase: int = 1
    # What has been passed over so far. Its tokens count as read.
    skipped_batches: int = 0
    skipped_tokens: int = 0
    history: DataHistory = DataHistory()


def next_batch(batch: int, skipped: Ranges) -> int:
    batch += 1
    for first, last in sorted(map(tuple, skipped)):
        batch = last + 1 if first <= batch <= last else batch
    return batch


def previous_batch(batch: int, skipped: Ranges) -> int:
    return -next_batch(-batch, [(-last, -first) for first, last in skipped])


def merged(skipped: Ranges, up_to: int | None = None) -> list[list[int]]:
    """The one shortest spelling of the ranges, or of their part up to a batch."""
    joined: list[list[int]] = []
    for first, last in sorted(map(tuple, skipped)):
        last = last if up_to is None else min(last, up_to)
        if joined and first <= joined[-1][1] + 1:
            joined[-1][1] = max(joined[-1][1], last)
        elif first <= last:
            joined.append([first, last])
    return joined
