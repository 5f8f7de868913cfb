"""Packs records as bytes, for any store that keeps bytes by key."""

from collections.abc import Callable
from struct import Struct
from typing import Final, Protocol

from ratelimit_asgi.algorithms import Outcome, State

from .evaluator import CheckEvaluator, Record, Update
from .steps import Keys, Step

# A packed record is (expires, rank, *state), as 64-bit integers.
_EXPIRES: Final = 0
_RANK: Final = 1
_HEADER_LENGTH: Final = 2
_MAX_STATE_LENGTH: Final = 256
_STRUCTS = [Struct(f"<{length}q") for length in range(_HEADER_LENGTH + _MAX_STATE_LENGTH + 1)]
_PACK_BY_LENGTH = [struct.pack for struct in _STRUCTS]
_UNPACK_BY_SIZE = {struct.size: struct.unpack for struct in _STRUCTS}

read_header: Final[Callable[[bytes], tuple[int, int]]] = _STRUCTS[_HEADER_LENGTH].unpack_from
"""Returns a packed record's expiry, in Unix microseconds, and its eviction rank."""


class Records(Protocol):
    """A store's contents. The caller of `run_pass` has exclusive access until it returns."""

    def get(self, key: str, /) -> bytes | None:
        """Return the record under `key`, or `None` if there is none."""

    def put(self, key: str, record: bytes, expires: int, /) -> None:
        """Store `record`. From `expires` (Unix microseconds), it and its entries may be deleted."""

    def get_entry(self, key: str, index: int, /) -> bytes | None:
        """Return the numbered entry `index` of the record under `key`, or `None`."""

    def put_entry(self, key: str, index: int, entry: bytes | None, /) -> None:
        """Store a numbered entry of the record under `key`. `None` deletes it, if it exists."""

    def clear_entries(self, key: str, /) -> None:
        """Delete all numbered entries of the record under `key`."""


def run_pass(records: Records, steps: tuple[Step, ...], keys: Keys, now: int) -> list[Outcome]:
    """Execute one check (a "pass") on `records` at `now` (Unix microseconds).

    Return one outcome per step.
    """
    outcomes, updates = create_evaluator(records).evaluate_check(steps, keys, now)
    save_updates(records, updates)
    return outcomes


def create_evaluator(records: Records) -> CheckEvaluator:
    """Return an evaluator that unpacks `records`."""

    def get_record(key: str) -> Record | None:
        if (packed := records.get(key)) is None:
            return None
        numbers = _UNPACK_BY_SIZE[len(packed)](packed)
        return numbers[_EXPIRES], numbers[_RANK], numbers[_HEADER_LENGTH:], None

    def get_entry(key: str, index: int) -> State | None:
        packed = records.get_entry(key, index)
        return None if packed is None else unpack_entry(packed)

    return CheckEvaluator(get_record, get_entry, records.clear_entries)


def save_updates(records: Records, updates: list[Update]) -> None:
    """Pack `updates`, from an evaluator, and write them to `records`."""
    for _, key, _, expires, rank, state, writes in updates:
        pack = _PACK_BY_LENGTH[_HEADER_LENGTH + len(state)]
        records.put(key, pack(expires, rank, *state), expires)
        if writes:
            for index in writes:
                entry = writes[index]
                packed = None if entry is None else pack_entry(entry)
                records.put_entry(key, index, packed)


def pack_entry(entry: State) -> bytes:
    """Return `entry` as 64-bit integers."""
    return _PACK_BY_LENGTH[len(entry)](*entry)


def unpack_entry(packed: bytes) -> State:
    """Return the entry that `pack_entry` packed."""
    return _UNPACK_BY_SIZE[len(packed)](packed)
