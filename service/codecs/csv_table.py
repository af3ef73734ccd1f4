"""A table of numbers, as spreadsheets, pandas and NumPy save one."""

import array
import csv
import io
import math
import re
from collections.abc import Iterator

import numpy as np

from model_store.errors import InputError, LimitError, ShapeError
from model_store.tensors import FREE, Array, TensorSpec
from service.codecs.tensors import Buffer, shown

MAX_COLUMNS = 1 << 22
MAX_LINES = 1 << 21
MAX_HEADINGS = 100

_SEPARATORS = "\t;|,"
_FILLER = _SEPARATORS + ' "\r\n\xa0'
_MISSING = re.compile(r"(?i)#?n/?a|null|none|[-?]|#[a-z/0]+[!?]")
_LIKE_A_NUMBER = re.compile(r"[-+\u2212]?[.,]?\d\S*")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def read(name: str, data: Buffer) -> Array:
    """Rows by columns, as float64. A title, a header and an unnamed index column are left out."""
    # Only headings can hold anything but ASCII, and they are not used.
    text = str(data, "utf-8-sig", "replace").rstrip(_FILLER.replace('"', "") + "\x1a")
    if "\0" in text:
        raise InputError(f"input {name!r}: got binary or UTF-16 data, expected CSV; save it as UTF-8")
    if max(text.count("\n"), text.count("\r")) >= MAX_LINES:
        raise LimitError(f"input {name!r}: the CSV is past the limit of {MAX_LINES} lines")
    try:
        return _Table(name).read(_rows(name, text))
    except csv.Error as error:
        raise InputError(f"input {name!r}: the CSV cannot be read: {error}") from None


def fit(table: Array, spec: TensorSpec) -> Array:
    """A table in the input's shape: a line for each sample, or else one sample over all the lines."""
    if spec.shape is None or spec.accepts(table.shape):
        return table
    if len(spec.shape) <= 1:
        return table.reshape([-1] * len(spec.shape)) if table.size == 1 or (spec.shape and 1 in table.shape) else table
    sample = spec.shape[1:]
    if FREE not in sample and math.prod(sample) in (table.shape[1], table.size):
        return table.reshape(-1, *sample)
    if spec.accepts(whole := (1,) * (len(spec.shape) - 2) + table.shape) and (len(table) > 1 or len(sample) == 2):
        return table.reshape(whole)
    raise ShapeError(
        f"input {spec.name!r}: got {len(table)} CSV rows of {table.shape[1]} values, expected {list(spec.shape)} "
        "with a row for each sample; where sizes are free, state them, as in ?shape=1,3,32,32"
    )


def _rows(name: str, text: str) -> Iterator[tuple[int, list[str]]]:
    """Each line that has something in it, with its number."""
    last_line = text[max(text.rfind("\n"), text.rfind("\r")) + 1 :]
    unquoted = re.sub(r'"[^"]*"', "", last_line).strip()
    separator = next((mark for mark in _SEPARATORS if mark in unquoted), " " if " " in unquoted else ",")
    for number, line in enumerate(io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8"), 1):
        if not line.strip(_FILLER):
            continue
        if line.count(separator) >= MAX_COLUMNS:
            raise LimitError(f"input {name!r}: CSV line {number} is past the limit of {MAX_COLUMNS} columns")
        cells = next(csv.reader([line.rstrip()], delimiter=separator, skipinitialspace=True))
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield number, cells


class _Table:
    def __init__(self, name: str) -> None:
        self._name = name
        self._doubtful_comma: tuple[int, str] | None = None
        self._decimal_comma = False
        self._decimal_point = False

    def read(self, rows: Iterator[tuple[int, list[str]]]) -> Array:
        headings: list[tuple[int, list[str]]] = []
        for number, cells in rows:
            if all(map(_is_number, filter(str.strip, cells))) and (cells[0].strip() or not _counts_up(cells[1:])):
                break
            if headings and not headings[-1][1][0].strip() and all(map(_is_number, cells[1:] or ["?"])):
                break  # The first row under an index column, whose labels need not be numbers.
            headings.append((number, cells))
            if len(headings) > MAX_HEADINGS:
                raise self._no_numbers(headings)
        else:
            raise self._no_numbers(headings)

        width = len(cells)
        header = headings[-1][1] if headings else []
        has_index = len(header) == width and not header[0].strip()
        if len(header) > width and headings[-1][0] == number - 1 and not header[0].startswith("#"):
            raise self._error(number, f"got {width} values, expected {len(header)} as in the header")
        for heading in headings:
            self._check_heading(*heading, width)
        first = int(has_index)
        values = array.array("d", self._numbers(number, cells[first:]))
        maybe_header = _counts_up(cells) and not headings
        for line, row in rows:
            if len(row) != width:
                raise self._error(line, f"got {len(row)} values, expected {width} as on line {number}")
            values.extend(self._numbers(line, row[first:]))

        if self._doubtful_comma and not self._decimal_comma:
            line, cell = self._doubtful_comma
            raise self._error(line, f"the comma in {cell!r} may mark decimals or thousands; write numbers as 1234.5")
        if maybe_header and self._decimal_point:
            raise self._error(number, "0, 1, 2, ... may be a header or data; remove the header, or write 0.0 for data")
        return np.frombuffer(values).reshape(-1, width - first)

    def _check_heading(self, line: int, cells: list[str], width: int) -> None:
        """A first row with a slip in it must not be dropped as though it were a header."""
        if len(cells) != width or (not cells[0].strip() and _counts_up(cells[1:])):
            return
        if any(_LIKE_A_NUMBER.fullmatch(cell.strip()) or _MISSING.fullmatch(cell.strip()) for cell in cells):
            self._numbers(line, cells)

    def _numbers(self, line: int, cells: list[str]) -> list[float]:
        self._decimal_point = self._decimal_point or any("." in cell for cell in cells)
        try:
            numbers = list(map(float, cells))
        except ValueError:
            numbers = [self._number(line, cell.strip()) for cell in cells]
        if self._decimal_point and (self._decimal_comma or self._doubtful_comma):
            raise self._error(line, "the numbers mix commas and points; write them as 1234.5")
        return numbers

    def _number(self, line: int, cell: str) -> float:
        if not _is_number(cell):
            raise self._error(line, f"got {shown(cell) if cell else 'an empty cell'}, expected a number such as 1234.5")
        if _MAYBE_THOUSANDS.fullmatch(plain := cell.replace("\u2212", "-")):
            self._doubtful_comma = self._doubtful_comma or (line, cell)
        elif "," in cell:
            self._decimal_comma = True
        return float(plain.replace(",", "."))

    def _no_numbers(self, headings: list[tuple[int, list[str]]]) -> InputError:
        if not headings:
            return InputError(f"input {self._name!r}: got an empty CSV, expected rows of numbers")
        line, cells = headings[-1]
        cell = next((cell for cell in cells if not _is_number(cell)), "")
        return self._error(line, f"got {shown(cell)}, expected a row of nothing but numbers")

    def _error(self, line: int, cause: str) -> InputError:
        return InputError(f"input {self._name!r}, CSV line {line}: {cause}")


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace("\u2212", "-").replace(",", "."))
    except ValueError:
        return False
    return True


def _counts_up(cells: list[str]) -> bool:
    """pandas names the columns 0, 1, 2, ... when they have no names."""
    return len(cells) > 1 and all(cell == str(index) for index, cell in enumerate(cells))
