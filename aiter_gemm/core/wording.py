"""Counts in messages."""


def counted(count: int, one: str, many: str = "") -> str:
    """As in "1 row" and "2,000 rows". Give `many` where it is not `one` and an "s", as with "row is", "rows are"."""
    return f"{count:,} {one if count == 1 else many or f'{one}s'}"
