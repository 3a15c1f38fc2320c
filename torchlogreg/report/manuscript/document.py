"""A manuscript as plain text cells, and its rendering in each format, which escapes them."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torchlogreg.atomic import replace_atomically
from torchlogreg.report.page.rendering import render_template

_PACKAGE = "http://schemas.openxmlformats.org/package/2006"
# The parts of a .docx file other than the document.
_DOCX_PARTS = {
    "[Content_Types].xml": f'<Types xmlns="{_PACKAGE}/content-types"><Default Extension="rels" '
    'ContentType="application/vnd.openxmlformats-package.relationships+xml"/><Default '
    'Extension="xml" ContentType="application/xml"/><Override PartName="/word/document.xml" '
    'ContentType="application/vnd.openxmlformats-officedocument.wordprocessingml.document.main+xml"'
    "/></Types>",
    "_rels/.rels": f'<Relationships xmlns="{_PACKAGE}/relationships"><Relationship Id="rId1" '
    'Type="http://schemas.openxmlformats.org/officeDocument/2006/relationships/officeDocument" '
    'Target="word/document.xml"/></Relationships>',
}
_XML_DECLARATION = '<?xml version="1.0" encoding="UTF-8" standalone="yes"?>\n'
# The last two alternatives would start an automatic link.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|~$^&#!{}@]|:(?=\S*[/:])|(?<=www)\.", re.IGNORECASE)
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # Brackets and a star would be arguments of the preceding \\.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
    | {'"': r"\textquotedbl{}", "-": "-{}", "–": "--", "∞": r"$\infty$"}
    | {"≤": r"$\leq$", "≥": r"$\geq$", "−": "$-$"}
)


class Row(NamedTuple):
    # It may have fewer cells than the table has headings.
    cells: Sequence[str]
    # "variable", "level" for an indented row, or "section" for a title across the table.
    kind: str = "variable"


class ManuscriptTable(NamedTuple):
    caption: str
    headings: Sequence[str]
    rows: Sequence[Row]
    notes: str

    @property
    def padded_rows(self) -> list[Row]:
        width = len(self.headings)
        return [Row([*cells, *[""] * (width - len(cells))], kind) for cells, kind in self.rows]


class Manuscript(NamedTuple):
    """No text contains a control character."""

    tables: Sequence[ManuscriptTable]
    methods: str

    def write_files(self, directory: Path) -> None:
        for suffix, text in ("md", self._format_markdown()), ("tex", self._format_latex()):
            with replace_atomically(directory / f"manuscript_table.{suffix}") as path:
                path.write_text(text, encoding="utf-8")
        # A template takes milliseconds, and python-docx a tenth of the time of a small run.
        parts = _DOCX_PARTS | {"word/document.xml": render_template("word.xml", manuscript=self)}
        with (
            replace_atomically(directory / "manuscript_table.docx") as path,
            zipfile.ZipFile(path, "w") as archive,
        ):
            for name, text in parts.items():
                archive.writestr(
                    zipfile.ZipInfo(name), _XML_DECLARATION + text, zipfile.ZIP_DEFLATED
                )

    def _format_markdown(self) -> str:
        def escape(text: str) -> str:
            return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", text.strip())

        styles = {"variable": "{}", "level": "&emsp;{}", "section": "**{}**"}
        blocks: list[str] = []
        for table in self.tables:
            rows = [list(map(escape, table.headings)), [":--"] + ["--:"] * len(table.headings[1:])]
            for (name, *cells), kind in table.padded_rows:
                rows.append([styles[kind].format(escape(name)), *map(escape, cells)])
            lines = "\n".join(f"| {' | '.join(cells)} |" for cells in rows)
            blocks += f"**{escape(table.caption)}**", lines, escape(table.notes)
        return "\n\n".join([*blocks, "**Methods**", escape(self.methods)]) + "\n"

    def _format_latex(self) -> str:
        def escape(text: str) -> str:
            return text.translate(_LATEX_ESCAPES)

        def format_row(row: Row) -> str:
            name, *cells = map(escape, row.cells)
            if row.kind == "section":
                return rf"\multicolumn{{{len(row.cells)}}}{{l}}{{\textbf{{{name}}}}} \\"
            indent = r"\leftskip=1em " * (row.kind == "level")
            name = rf"\raggedright {indent}{name}".replace(":", r":\allowbreak{}")
            return " & ".join([name, *cells]) + r" \\"

        lines = [r"% Needs \usepackage[T1]{fontenc} and \usepackage{booktabs,longtable}."]
        for table in self.tables:
            lines += [
                r"{\footnotesize\setlength{\tabcolsep}{4pt}",
                rf"\begin{{longtable}}{{p{{0.26\linewidth}}{'r' * len(table.headings[1:])}}}",
                rf"\caption{{{escape(table.caption)}}} \\",
                *(r"\toprule", format_row(Row(table.headings)), r"\midrule", r"\endfirsthead"),
                *(r"\toprule", format_row(Row(table.headings)), r"\midrule", r"\endhead"),
                *map(format_row, table.padded_rows),
                *(
                    r"\bottomrule",
                    r"\end{longtable}",
                    rf"\noindent {escape(table.notes)}\par}}",
                    "",
                ),
            ]
        return "\n".join([*lines, rf"\paragraph{{Methods}} {escape(self.methods)}", ""])
