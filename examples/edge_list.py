"""Reads an edge list as people and spreadsheets save one."""

import codecs
import csv
import re
from pathlib import Path

import numpy as np

NAMES = (("source", "src", "from"), ("target", "dst", "to", "destination"), ("weight", "score"))
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|[-+]?inf", re.IGNORECASE)
COMMENT = re.compile(r"(^|\s)(#(?!N/A|[A-Z/0]+[!?])|%|//).*|\x1a")  # A spreadsheet's #DIV/0! is no comment.
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def read_edges(path):
    """The sources and targets (int64), and the weights (float64, or `None`). Raises `ValueError` naming the line.

    Columns are source, target and perhaps weight, in that order unless a header names them. The edges begin at the
    first line with two numbers; above it may stand titles and a header.
    """
    try:
        rows = list(_rows(_decode(Path(path).read_bytes())))
    except csv.Error as error:
        raise ValueError(f"this is not an edge list: {error}") from error
    start = next((at for at, (_, cells) in enumerate(rows) if sum(map(_is_number, cells)) >= 2), len(rows))
    if start == len(rows):
        raise ValueError("found no edges: each line needs two whole numbers, the ids of its source and target")
    for line, cells in rows[:start]:
        if any(map(_is_number, cells)) and len(cells) in (1, len(rows[start][1])):
            raise ValueError(f"line {line}: {cells} is neither a header nor an edge between two whole numbers")
    header = rows[start - 1][1] if start else None
    rows = [row for row in rows[start:] if row[1] != header]

    width = len(rows[0][1])
    for line, cells in rows:
        if len(cells) != width:
            raise ValueError(f"line {line} has {len(cells)} columns, but line {rows[0][0]} has {width}")
    columns = [[(line, cells[at]) for line, cells in rows] for at in _columns(header, rows[0]) if at is not None]
    return _ids(columns[0]), _ids(columns[1]), _weights(columns[2]) if columns[2:] else None


def _decode(data):
    for mark, encoding in ((codecs.BOM_UTF32_LE, "utf-32"), (b"\xff\xfe", "utf-16"), (b"\xfe\xff", "utf-16")):
        if data.startswith(mark):
            return data.decode(encoding)
    if b"\0" in data[:2]:
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le")
    if b"\0" in data:
        raise ValueError("this is not a text file; unpack it, or save it as CSV")
    return data.decode(errors="replace")  # Only titles and comments can hold more than ASCII.


def _rows(text):
    """The number and cells of each line that holds something."""
    if text.startswith("%%MatrixMarket"):
        raise ValueError("this is a Matrix Market file; delete its banner and its line of sizes to leave the edges")
    for line, content in enumerate(text.replace("\ufeff", "").replace("−", "-").splitlines(), 1):
        if cells := _split(COMMENT.sub("", content).strip()):
            yield line, cells


def _split(content):
    bare = re.sub(r'"[^"]*"', "0", content)
    # Where blanks alone part two numbers, a comma is part of a number.
    marks = ";|\t" if re.search(r"\d\s+[-+\d]", bare) else ";|,\t"
    separator = next((mark for mark in marks if mark in bare), " ")
    if separator.isspace():
        content = re.sub(rf"\s*{separator}\s*", separator, content)
    cells = [
        cell.strip().strip("'") for cell in next(csv.reader([content], delimiter=separator, skipinitialspace=True))
    ]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _is_number(cell):
    return NUMBER.fullmatch(cell) is not None


def _columns(header, first_row):
    line, cells = first_row
    titles = [title.lower() for title in header or []]
    if len(titles) != len(cells):
        if any(title in NAMES[0] for title in titles):
            raise ValueError(f"line {line} has {len(cells)} columns, but the header names {len(titles)}")
        titles = []
    named = [next((at for at, title in enumerate(titles) if title in names), None) for names in NAMES]
    if None not in named[:2]:
        return named
    # A column without a title is an index, such as pandas writes.
    columns = [at for at, cell in enumerate(titles or cells) if cell]
    if len(columns) > 3:
        raise ValueError(f"line {line} has {len(columns)} columns; add a header that names source, target and weight")
    return columns


def _ids(cells):
    ids = []
    for line, cell in cells:
        # Spreadsheets round long ids when they write them with an exponent, and 1.000 may be a thousand.
        whole = re.fullmatch(r"([-+]?\d{1,19})([.,]00?)?", cell)
        if not whole or not -(2**63) <= int(whole[1]) < 2**63:
            raise ValueError(f"line {line}: an id must be a 64-bit whole number in plain digits, got {cell!r}")
        ids.append(int(whole[1]))
    return np.array(ids, np.int64)


def _weights(cells):
    for line, cell in cells:
        if not _is_number(cell):
            raise ValueError(f"line {line}: a weight must be a number without thousands separators, got {cell!r}")
    with_comma = [(line, cell) for line, cell in cells if "," in cell]
    if with_comma and all(GROUPED.fullmatch(cell) for _, cell in with_comma):
        line, cell = with_comma[0]
        raise ValueError(f"line {line}: the comma in {cell!r} may mark decimals or thousands; write a point or nothing")
    return np.array([float(cell.replace(",", ".")) for _, cell in cells])
