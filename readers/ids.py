"""COCO's ids, which tools write as 1, 1.0, "1" or "000001"."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

Id = int | str


def written_id(value: Any) -> Id:
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and value == int(value):
        return int(value)
    raise ValueError(f"{value!r} is not an id")


def plain_id(value: Any) -> Id:
    """The id as an integer where it is one, so that 1 and "001" are equal."""
    if isinstance(value, str) and value.strip().isdecimal():
        return int(value)
    return written_id(value)


class IdIndex:
    """Finds an id's index in a list. 1 and "01" are the same id, unless the list has both."""

    def __init__(self, ids: Sequence[Id], what: str) -> None:
        self.places: dict[Id, int] = {}
        spellings = Counter(map(plain_id, ids))
        for place, written in enumerate(ids):
            key = plain_id(written) if spellings[plain_id(written)] == 1 else written
            if self.places.setdefault(key, place) != place:
                raise ValueError(f"two {what} have the id {written!r}")

    def find(self, value: Any) -> int:
        """-1 for an id that is not in the list."""
        written = written_id(value)
        for spelling in (written, str(written), plain_id(written)):
            if spelling in self.places:
                return self.places[spelling]
        return -1

    def find_all(self, values: Sequence[Any]) -> np.ndarray:
        return np.array([self.find(value) for value in values], dtype=int)
