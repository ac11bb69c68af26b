"""Reads a job trace: CSV as programs and spreadsheets write it."""

import codecs
import csv
import io
import re
from pathlib import Path

from hyperfed.errors import InvalidError, Problem
from hyperfed.manifests.limits import MAX_PROBLEMS
from hyperfed_hub.replay import MOST_GPUS, TraceJob

_COLUMNS = ("submit_s", "duration_s", "gpus")
_NUMBER = re.compile(r"\+?(\d{1,15}(\.\d*)?|\.\d+)([eE][-+]?0*\d)?", re.ASCII)
_TOTALS = ("total", "totals", "grand total", "sum")
_HEADER_WITHIN = 20
_HEADER_LENGTH = 100_000


def read_trace(path: Path) -> list[TraceJob]:
    raw = path.read_bytes()
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Only numbers are read, so what other columns hold in other encodings does no harm.
    text = raw.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")
    lines = io.StringIO(text, newline=None).readlines()
    start, delimiter, header = _find_header(lines, path)
    jobs: list[TraceJob] = []
    problems = []
    rows = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
    try:
        for row in rows:
            if not any(cell.strip() for cell in row):
                continue
            try:
                job = _job(row, header)
                if not _is_total(row, job, jobs):
                    jobs.append(job)
            except ValueError as error:
                # Only now, since a job's name may start like a comment.
                if row[0].startswith("#"):
                    continue
                problems.append(Problem(str(error), file=str(path), line=start + 1 + rows.line_num))
    except csv.Error as error:
        problems.append(Problem(str(error), file=str(path), line=start + 1 + rows.line_num))
    if problems or not jobs:
        raise InvalidError(problems[:MAX_PROBLEMS] or [Problem("has no jobs", file=str(path))])
    return jobs


def _find_header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:_HEADER_WITHIN]):
        for delimiter in ",;\t|":
            cells = csv.reader([line[:_HEADER_LENGTH]], delimiter=delimiter, skipinitialspace=True)
            names = [name.strip().lower() for name in next(cells)]
            if all(names.count(column) == 1 for column in _COLUMNS):
                return number, delimiter, names
    message = f"has no header that names each of {', '.join(_COLUMNS)} once"
    raise InvalidError([Problem(message, file=str(path))])


def _is_total(row: list[str], job: TraceJob, earlier: list[TraceJob]) -> bool:
    """A spreadsheet's row of sums. A job that is merely named so doesn't add up."""
    labelled = any(cell.strip(" :").lower() in _TOTALS for cell in row)
    return labelled and len(earlier) > 1 and job.gpus == sum(other.gpus for other in earlier)


def _job(row: list[str], header: list[str]) -> TraceJob:
    if any(cell.strip() for cell in row[len(header) :]):
        raise ValueError(
            f"has {len(row)} cells, and the header {len(header)}; is there a comma in a number?"
        )
    named = dict(zip(header, row, strict=False))
    cells = [named.get(column, "").strip() for column in _COLUMNS]
    for column, cell in zip(_COLUMNS, cells, strict=True):
        if not _NUMBER.fullmatch(cell):
            raise ValueError(f"{column} is {cell[:30]!r}; write a number from 0, such as 12 or 0.5")
    submit, duration, gpus = map(float, cells)
    if not (gpus.is_integer() and 1 <= gpus <= MOST_GPUS):
        raise ValueError(f"gpus is {cells[2]}; write a whole number from 1 to {MOST_GPUS}")
    return TraceJob(submit, duration, int(gpus))
