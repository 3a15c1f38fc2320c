"""Rendering of a template to a file, with all values escaped and all images embedded."""

from base64 import b64encode
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from torchlogreg.atomic import replace_atomically
from torchlogreg.report.formatting import format_metric, format_number, format_text

PAGE = "report.html"
# A wider plot spans a full row of the page, so that its text stays legible.
_MAX_NARROW_PIXELS = 820


class EmbeddedImage(NamedTuple):
    source: str
    caption: str
    wide: bool = False


class HtmlCell(NamedTuple):
    """`sort_key` orders the cells of a numeric column."""

    text: str
    sort_key: float | None = None
    link: str | None = None


class HtmlTable(NamedTuple):
    """`headings` holds each column's name and whether the column is numeric."""

    headings: list[tuple[str, bool]]
    rows: list[list[HtmlCell]]


def make_numeric_cell(value: float | None, text: str) -> HtmlCell:
    return HtmlCell(text, None if value is None or value != value else float(value))


def compile_templates(*names: str) -> None:
    """Compile the templates `names` ahead of `write_page`."""
    for name in names:
        _get_environment().get_template(name)


def render_template(template: str, **values: Any) -> str:
    return _get_environment().get_template(template).render(values)


def write_page(path: Path, template: str, **values: Any) -> None:
    text = render_template(template, **values)
    with replace_atomically(path) as temporary_path:
        # A command line may contain undecodable bytes.
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def encode_data_uri(png: bytes) -> str:
    return "data:image/png;base64," + b64encode(png).decode()


def load_plots(directory: Path, captions: Mapping[str, str]) -> list[EmbeddedImage]:
    """Return the plots named in `captions` that exist in the run `directory`."""
    paths = ((directory / "plots" / f"{name}.png", caption) for name, caption in captions.items())
    existing = ((path.read_bytes(), caption) for path, caption in paths if path.is_file())
    # A PNG's header holds its width in bytes 16 to 20.
    return [
        EmbeddedImage(encode_data_uri(png), text, int.from_bytes(png[16:20]) > _MAX_NARROW_PIXELS)
        for png, text in existing
    ]


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {"metric": format_metric, "number": format_number, "text": format_text}
    return environment
