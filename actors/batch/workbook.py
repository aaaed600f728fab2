"""Reads the rows of an Excel workbook."""

import warnings
import zipfile
from collections.abc import Iterator
from datetime import datetime, time
from pathlib import Path
from typing import Any

from openpyxl import load_workbook
from openpyxl.utils.escape import unescape
from openpyxl.worksheet.cell_range import CellRange
from openpyxl.xml.constants import SHEET_MAIN_NS
from openpyxl.xml.functions import iterparse

from triode.pipeline.batch.tasks import Sheet
from triode.pipeline.errors import TriodeError

_MAX_UNPACKED_BYTES = 2**28


def read_sheets(path: Path) -> list[Sheet]:
    """The visible sheets. A cell is text, unless it is a fraction."""
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            if sum(part.file_size for part in zipfile.ZipFile(file).filelist) > _MAX_UNPACKED_BYTES:
                raise TriodeError(f"it unpacks to more than {_MAX_UNPACKED_BYTES >> 20} MiB")
            books = (load_workbook(file, read_only=True, data_only=v) for v in (True, False))
            return [
                Sheet(list(_rows(values, formulas)), list(_merged(values)))
                for values, formulas in zip(*(book.worksheets for book in books), strict=True)
                if values.sheet_state == "visible"
            ]
    except TriodeError:
        raise
    except Exception as error:  # A damaged file can fail anywhere in the library.
        raise TriodeError(f"it is not an Excel workbook ({error}); save it as .xlsx") from None


def _rows(values: Any, formulas: Any) -> Iterator[list[Any]]:
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # Some programs store a wrong size.
    for row, written in zip(values.rows, formulas.rows, strict=True):
        yield [_value(cell, source) for cell, source in zip(row, written, strict=True)]


def _merged(sheet: Any) -> Iterator[tuple[int, int, int]]:
    """The library does not list merged cells in its read-only mode."""
    with sheet._get_source() as xml:
        for _, element in iterparse(xml):
            if element.tag == f"{{{SHEET_MAIN_NS}}}mergeCell":
                cells = CellRange(element.get("ref"))
                yield cells.min_col, cells.min_row, cells.max_row
            element.clear()


def _value(cell: Any, written: Any) -> Any:
    match cell.value:
        case None if written.data_type == "f" and cell.data_type != "str":
            raise TriodeError(
                f"{written.coordinate} is a formula that was never worked out; "
                "open the file in a spreadsheet and save it"
            )
        case None:
            return ""
        case bool(truth):
            return str(truth).upper()
        case float(number):
            return str(int(number)) if number.is_integer() else number
        case datetime() as moment if moment.time() == time():  # A date is stored as its midnight.
            return moment.date().isoformat()
        case value:
            return unescape(str(value)).replace("\r\n", "\n")
