"""One self-contained HTML page: no script, and nothing fetched from anywhere."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from foreplan.core.files import write_atomic
from foreplan.report.figures import data_uri, encode, house_style
from foreplan.report.tables import Table

REPORT_FILE = "report.html"


class Picture(NamedTuple):
    uri: str
    caption: str


class Section(NamedTuple):
    title: str
    findings: Sequence[str] = ()
    notes: Sequence[str] = ()
    pictures: Sequence[Picture] = ()
    tables: Sequence[Table] = ()
    paragraph: str = ""


def picture(draw: Callable[[], Figure], caption: str) -> Picture:
    with house_style():
        return Picture(data_uri(encode(draw(), "png"), "png"), caption)


def write_page(folder: Path, title: str, sections: Sequence[Section]) -> Path:
    templates = Environment(loader=PackageLoader(__package__), autoescape=True, trim_blocks=True)
    shown = [section for section in sections if any(section[1:])]
    path = folder / REPORT_FILE
    write_atomic(path, templates.get_template("page.html").render(title=title, sections=shown))
    return path
