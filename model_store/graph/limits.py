"""The guard on counts that a file states and no weights vouch for, where a lowering makes something for each."""

from model_store.errors import LimitError

MAX_COUNT = 1 << 16


def limited(count: int, what: str, limit: int = MAX_COUNT) -> int:
    if count > limit:
        raise LimitError(f"it has {count} {what}; the limit is {limit}")
    return count
