"""Reading lines of numbers as people and spreadsheets save them, for the A* examples."""

import re
import unicodedata
from pathlib import Path


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines of a text file that are neither blank nor comments, with their numbers."""
    raw = path.read_bytes()
    wide = raw[:2] in (b"\xff\xfe", b"\xfe\xff")
    text = raw.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    lines = enumerate((line.strip() for line in unicodedata.normalize("NFKC", text).splitlines()), start=1)
    return [(number, line) for number, line in lines if split_fields(line) and not re.match(r"#\s|```", line)]


def split_fields(line: str) -> list[str]:
    """Split at blanks, semicolons or bars; at commas too, unless they are decimal commas."""
    separators = r"[\s;|\"]+" if re.search(r"\d[\t;]", line) else r"[\s;|\",]+"
    return [field for field in re.split(separators, line) if field]


def as_number(field: str) -> float | None:
    """The value of a field that is a number of 0 or more, with a decimal point or comma."""
    return float(field.replace(",", ".")) if re.fullmatch(r"\d+([.,]\d*)?([eE][-+]?\d\d?)?", field) else None


def as_whole_numbers(fields: list[str]) -> list[int]:
    """The values of those fields that are whole numbers."""
    return [int(number) for number in map(as_number, fields) if number is not None and number.is_integer()]
