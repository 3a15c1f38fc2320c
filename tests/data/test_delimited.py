"""Variants of delimited text, compared with the rows that were written."""

import bz2
import csv
import gzip
import io
import lzma
import warnings

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchlogreg.data.delimited import reader, stream
from torchlogreg.data.formats import text as text_format
from torchlogreg.data.options import Layout, ReadOptions
from torchlogreg.data.read import read_batches, read_table
from torchlogreg.errors import InputError, InputWarning

HEADER = ["id", "age", "income", "city", "churn"]
CITIES = ["Paris", "Köln", "New York, NY"]
ROWS = [
    [f"{n:03}", "" if n == 4 else str(20 + n * 7 % 50), f"{n * 131}.25", CITIES[n % 3], "ny"[n % 2]]
    for n in range(1, 31)
]


def format_csv(rows, **options):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | options).writerows(rows)
    return text.getvalue()


def get_rows(table):
    return [[cell or "" for cell in row.values()] for row in table.columns.to_pylist()]


@pytest.fixture
def read_content(tmp_path):
    def read_content(content, layout=None, **options):
        path = tmp_path / "données [1] y=1.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, ReadOptions(**options), layout)[0]

    return read_content


PLAIN_CSV = format_csv([HEADER, *ROWS])
HEADER_LINE, BODY = format_csv([HEADER]), format_csv(ROWS)
EQUIVALENT_FILES = {
    "plain": PLAIN_CSV,
    "semicolons": format_csv([HEADER, *ROWS], delimiter=";"),
    "tabs": format_csv([HEADER, *ROWS], delimiter="\t"),
    "bars": format_csv([HEADER, *ROWS], delimiter="|"),
    "spaces": format_csv([HEADER, *ROWS], delimiter=" ", quoting=csv.QUOTE_ALL),
    "all quoted": format_csv([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "space after comma": format_csv([HEADER, *ROWS], delimiter="|", quoting=csv.QUOTE_ALL).replace(
        "|", ", "
    ),
    "crlf": PLAIN_CSV.replace("\n", "\r\n"),
    "cr": PLAIN_CSV.replace("\n", "\r"),
    "mixed line ends": PLAIN_CSV.replace("\n", "\r", 5).replace("y\n", "y\r\n"),
    "doubled cr": PLAIN_CSV.replace("\n", "\r\r\n"),
    "no last line end": PLAIN_CSV.rstrip(),
    "blank rows": "\n" + PLAIN_CSV.replace("\n", "\n\n  \n,,,,\n , ,,,\n", 3) + "\n\n",
    "trailing separators": PLAIN_CSV.replace("\n", ",,\n"),
    "trailing separator on rows": HEADER_LINE + BODY.replace("\n", ",\n"),
    "trailing separator on header": HEADER_LINE.replace("\n", ",\n") + BODY,
    "trailing separator on one row": HEADER_LINE + BODY.replace("\n", ",\n", 1),
    "left margin": format_csv([["", *row] for row in (HEADER, *ROWS)]),
    "padded names": HEADER_LINE.replace(",", " ,") + BODY,
    "header again": HEADER_LINE + format_csv(ROWS[:9]) + HEADER_LINE + format_csv(ROWS[9:]),
    "bom": PLAIN_CSV.encode("utf-8-sig"),
    "utf-16": PLAIN_CSV.encode("utf-16"),
    "gzip": gzip.compress(PLAIN_CSV.encode()),
    "bzip2": bz2.compress(PLAIN_CSV.encode(), 5),
    "zstd": pa.compress(PLAIN_CSV.encode(), "zstd", asbytes=True),
    "two gzip members": gzip.compress(HEADER_LINE.encode()) + gzip.compress(BODY.encode()),
    "xz": lzma.compress(PLAIN_CSV.encode()),
}
FILES_WITH_EXTRA_ROWS = {
    "title": "Customers\n" + PLAIN_CSV,
    "padded title": "Customers,,,,\n,,,,\n" + PLAIN_CSV,
    "export details": "Exported,2024-01-31,,,\nRows,30,,,\nBy,Ann,,,\n" + PLAIN_CSV,
    "many details": "Setting,1\n" * 40 + "\n" + PLAIN_CSV,
    "comments": "# one, two\n# three\n" + PLAIN_CSV,
    "sep line": "sep=,\n" + PLAIN_CSV,
    "codes above names": ",X1,X2,X3,Y\n" + PLAIN_CSV,
    "groups above names": "person,person,money,place,result\n" + PLAIN_CSV,
    "units": HEADER_LINE + ",years,EUR,,\n" + BODY,
    "dashes for units": HEADER_LINE + ",-,-,,\n" + BODY,
    "rule": HEADER_LINE + "---,---,---,---,---\n" + BODY,
    "total": PLAIN_CSV + "Total,1234,5678.5,,\n",
    "notes": PLAIN_CSV + "\nSource: our shop,,,,\n",
    "row count": PLAIN_CSV + "(30 rows affected)\n",
    "code fence": "```csv\n" + PLAIN_CSV + "```\n",
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("variant", EQUIVALENT_FILES)
def test_equivalent_files_give_the_same_rows(read_content, variant):
    table = read_content(EQUIVALENT_FILES[variant])
    assert table.columns.column_names == HEADER
    assert get_rows(table) == ROWS


@pytest.mark.parametrize("layout", [None, Layout(tuple(HEADER))])
@pytest.mark.parametrize("variant", FILES_WITH_EXTRA_ROWS)
def test_rows_around_the_table_are_dropped_and_reported(
    read_content, variant, layout, caplog, recwarn
):
    with caplog.at_level("INFO", "torchlogreg"):
        table = read_content(FILES_WITH_EXTRA_ROWS[variant], layout)
    assert "left out" in caplog.text + "".join(str(warning.message) for warning in recwarn)
    assert table.columns.column_names == HEADER
    assert get_rows(table) == ROWS


@pytest.mark.parametrize(
    ("encoding", "word"),
    [
        ("cp1252", "Crème brûlée à Köln"),
        ("cp1251", "Привет из Москвы"),
        ("gbk", "客户是否已经流失"),
        ("cp932", "お客様のコメントです"),
        ("cp949", "고객 이탈 여부입니다"),
    ],
)
def test_code_pages(read_content, encoding, word):
    with pytest.warns(InputWarning, match="data.encoding"):
        table = read_content(("x,y\n" + f"1,{word}\n2,b\n" * 9).encode(encoding))
    assert get_rows(table)[0] == ["1", word]


def test_legacy_encoding_after_the_sample_requires_the_option(read_content, monkeypatch):
    monkeypatch.setattr(stream, "HEAD_BYTES", 100)
    rows = [["1", "plain"]] * 300 + [["2", "Crème brûlée à Köln"]]
    content = format_csv([["x", "y"], *rows])
    assert get_rows(read_content(gzip.compress(content.encode()))) == rows
    with pytest.raises(InputError, match="data.encoding"):
        read_content(content.encode("cp1252"))
    assert get_rows(read_content(content.encode("cp1252"), encoding="cp1252")) == rows


def test_late_non_ascii_character(read_content):
    text = "x,y\n" + "1,plain words\n" * 30_000 + "2,Köln\n"
    assert get_rows(read_content(text))[-1] == ["2", "Köln"]


@pytest.mark.parametrize(
    ("text", "names", "first"),
    [
        ("1.5,2,0\n2.5,3,1\n", "x1 x2 y", "1.5 2 0"),
        ("1,5;2,5;0\n2,5;3,5;1\n", "x1 x2 y", "1,5 2,5 0"),
        ("1,5 2,5 0\n2,5 3,5 1\n", "x1 x2 y", "1,5 2,5 0"),
        ("  1.5   2 a\n 12.5 \t3  b \n3 4 a\n", "x1 x2 y", "1.5 2 a"),
        ("?,NA,a\n1,2,b\n3,4,a\n5,6,b\n", "x1 x2 y", "? NA a"),
        ("1,2,rare\n5,2,a\n3,4,a\n5,6,a\n", "x1 x2 y", "1 2 rare"),
        ("1.5,oops,2,0\n1,2,3,1\n3,4,5,0\n5,6,7,1\n", "x1 x2 x3 y", "1.5 oops 2 0"),
        ("p,x,e\ne,x,p\np,b,e\ne,b,p\n", "x1 x2 y", "p x e"),
        ("1,2,0,\n2,3,1,\n", "x1 x2 y", "1 2 0"),
        ("0,1,2\n1,0,1\n0,0,2\n1,1,0\n", "x1 x2 y", "0 1 2"),
        ("cap,class\nx,p\nx,e\nb,e\nb,p\n", "cap class", "x p"),
        ("smoker,y\n" + "smoker,a\nnever,b\n" * 3, "smoker y", "smoker a"),
        ("0,1,target\n0.5,1.5,0\n0.7,1.1,1\n", "0 1 target", "0.5 1.5 0"),
        ("0,1,2\n0.5,1.5,0\n0.7,1.1,1\n", "0 1 2", "0.5 1.5 0"),
        ("kind,2019,2020\na,5,6\nb,7,9\na,1,4\nb,2,2\n", "kind 2019 2020", "a 5 6"),
        ("x,y\nabout,0\n2,1\n3,0\n4,1\n", "x y", "about 0"),
        ("x,tags,y\n1,a;b,0\n2,a;c,1\n3,b;c,1\n", "x tags y", "1 a;b 0"),
        ('"x" "y"\n"1" 5 0\n"2" 7 1\n', "unnamed_1 x y", "1 5 0"),
        (",x,y\n0,5,0\n1,7,1\n", "unnamed_1 x y", "0 5 0"),
        ("# x,y\n5,0\n7,1\n", "x y", "5 0"),
        ("# a b y\n5 1 0\n7 2 1\n", "a b y", "5 1 0"),
        ("x,y\n#1,0\n#2,1\n", "x y", "#1 0"),
        ("x,y\n5,0\n", "x y", "5 0"),
    ],
)
def test_header_and_delimiter_are_detected(read_content, text, names, first):
    table = read_content(text)
    assert table.columns.column_names == names.split()
    assert get_rows(table)[0] == first.split()
    assert table.named == (not names.startswith("x1"))


@pytest.mark.parametrize("delimiter", ",\t ")
@pytest.mark.parametrize(
    "preamble", ["# Exported: 2022-01-19\n# Source: shop\n", "By,Ann\nRows,3\n\n"]
)
def test_metadata_above_a_table_without_header(read_content, preamble, delimiter):
    with pytest.warns(InputWarning, match="2 row"):
        table = read_content(
            (preamble + "0.5,-4.5,1\n0.6,8.5,1\n0.2,-3.5,0\n").replace(",", delimiter)
        )
    assert (table.named, len(table), get_rows(table)[0]) == (False, 3, ["0.5", "-4.5", "1"])


def test_options_override_detection(read_content):
    assert read_content("1,2\n3,4\n", header=True).columns.column_names == ["1", "2"]
    assert get_rows(read_content("a,b\n3,4\n", header=False)) == [["a", "b"], ["3", "4"]]
    table = read_content("a~b\nc~d\n1~2\n", skiprows=1, header=True, delimiter="~")
    assert table.columns.to_pydict() == {"c": ["1"], "d": ["2"]}
    assert table.row_numbers.tolist() == [3]
    assert get_rows(read_content("x,y\n1,Łódź\n".encode("cp1250"), encoding="cp1250")) == [
        ["1", "Łódź"]
    ]


def test_cells_are_read_verbatim(read_content):
    rows = [["007", "9007199254740993", "1.50", "NA"], ["7", "9007199254740992", " 2", "yes"]]
    last_row = ["x", "1", "29999.5", "?"]
    table = read_content(format_csv([list("abcd"), *rows * 300, last_row]))
    assert get_rows(table) == [*rows * 300, last_row]


def test_repeated_and_blank_names(read_content):
    with pytest.warns(InputWarning, match="a_3"):
        table = read_content("a,a,a_2,,y\n1,2,3,4,0\n5,6,7,8,1\n")
    assert table.columns.column_names == ["a", "a_3", "a_2", "unnamed_4", "y"]


def test_row_numbers_are_lines_of_the_file(read_content):
    table = read_content('x,y\n1,a\n\n2,"b\nc"\n3,d\n')
    assert table.row_numbers.tolist() == [2, 4, 6]
    assert get_rows(table)[1] == ["2", "b\nc"]


@pytest.mark.parametrize("count", [3, 3000])
def test_ragged_lines(read_content, count):
    start = "x,kind,z,y\n" + "1,a,2,0\n" * count
    with pytest.warns(InputWarning, match=f"end early, first line {count + 2}"):
        assert get_rows(read_content(start + "5,a\n"))[count:] == [["5", "a", "", ""]]
    for line in ("5,a,b,2,0", "a,2,0"):
        with pytest.raises(InputError, match=f"Line {count + 2} .* where the table has 4"):
            read_content(start + line + "\n1,a,2,0\n")


def test_literal_quotes_merge_no_rows(read_content):
    rows = [["ham", "plain"], ["ham", '"opens'], ["spam", "between"], ["spam", 'closes"']]
    assert get_rows(read_content("".join("\t".join(row) + "\n" for row in rows))) == rows
    assert get_rows(read_content('x,y\n1,"a\n2,b\n3,"c\n')) == [
        ["1", '"a'],
        ["2", "b"],
        ["3", '"c'],
    ]


@pytest.mark.parametrize("count", [3, 3000])
@pytest.mark.parametrize("last_line", ["a,5", "a,5,", "a"])
def test_truncated_last_line_is_rejected(read_content, count, last_line):
    content = "kind,x,z,y\n" + "a,1,2,0\n" * count + last_line
    with pytest.raises(InputError, match=f"Line {count + 2} .* no line end"):
        read_content(content)


@pytest.mark.parametrize("footer", ["Total,3", "(3 rows affected)", "```"])
def test_short_footer_needs_no_line_end(read_content, footer, recwarn):
    assert len(read_content("kind,x,z,y\n" + "a,1,2,0\n" * 3 + footer)) == 3


@pytest.mark.parametrize("delimiter", ",;")
@pytest.mark.parametrize("count", [2, 300])
@pytest.mark.parametrize(
    "lines", ['7,"big,0\n8,mid,1\n9,small",0\n', '7,"big,0\n9,small,1"\n', '"7,big,0\n9",small,1\n']
)
def test_quotes_that_would_merge_rows_are_rejected(read_content, delimiter, count, lines):
    valid_lines = "".join(f"{index},note {index},{index % 2}\n" for index in range(count))
    with pytest.raises(InputError, match=f"Line {count + 2} .* opens a quote"):
        read_content(f"x,note,y\n{valid_lines}{lines}{valid_lines}".replace(",", delimiter))


@pytest.mark.parametrize("order", [1, -1])
def test_multiline_text_with_a_comma_in_each_line_is_one_cell(read_content, order):
    rows = [[["ham", "spam"][index % 2], f"message {index}"][::order] for index in range(30)]
    rows[9] = ["ham", "Dear Ann\nyes, see you" if order > 0 else "Hello, Ann\nbye"][::order]
    assert get_rows(read_content(format_csv([["label", "text"][::order], *rows]))) == rows


@pytest.mark.parametrize("name", ["text", "Nachricht"])
def test_header_that_repeats_a_label(read_content, name):
    body = "".join(f"call me at {index},{'spam' if index % 3 else 'ham'}\n" for index in range(30))
    assert read_content(f"{name},spam\n{body}").columns.column_names == [name, "spam"]
    assert len(read_content(f"see you,spam\n{body}")) == 31
    assert len(read_content(f"Ok,spam\nYes,ham\n{body}")) == 32
    assert len(read_content(f"{name},spam\n{body}", rules_version=1)) == 31


def test_huge_cell_among_the_first_rows(read_content):
    rows = [[f"id{index}", "note", "ab"[index % 2]] for index in range(20)]
    rows[4][1] = "x" * 17 * 2**20
    assert (
        get_rows(read_content("".join(",".join(row) + "\n" for row in [["x", "note", "y"], *rows])))
        == rows
    )


def test_sorted_level_called_total_is_data(read_content):
    assert len(read_content("loss,x,y\n" + "partial,1,0\n" * 300 + "total,2,1\n" * 30)) == 330


def test_bare_carriage_return_in_a_cell(read_content):
    table = read_content("x,note,y\r\n1,one,0\r\n2,two\rmore,1\r\n3,three,0\r\n4,four,1\r\n")
    assert get_rows(table)[1:3] == [["2", "two more", "1"], ["3", "three", "0"]]


def test_a_level_called_total_is_data(read_content):
    assert len(read_content("loss,x,y\n" + "partial,1,0\ntotal,2,1\n" * 4)) == 8


def test_new_rows_are_read_by_the_training_layout(read_content):
    layout = Layout(("a", "y", "b"), target=("y",))
    assert read_content("1,2\n", layout).columns.column_names == ["a", "b"]
    assert read_content("1,0,2\n", layout).columns.column_names == ["a", "y", "b"]
    assert get_rows(read_content("1,\n2,\n", layout)) == [["1", ""], ["2", ""]]
    assert get_rows(read_content("b,a\nred,blue\n", layout)) == [["red", "blue"]]
    assert get_rows(read_content("a,b\nNA,NA\n1,2\n", layout)) == [["NA", "NA"], ["1", "2"]]
    with pytest.raises(InputError, match="no header and 4 column"):
        read_content("1,2,3,4\n", layout)


def test_few_rows_of_words_are_data_if_training_had_no_header(read_content):
    layout = Layout(("x1", "x2", "y"), named=False)
    assert get_rows(read_content("red,big\nblue,small\n", layout)) == [
        ["red", "big"],
        ["blue", "small"],
    ]
    assert get_rows(read_content("a,b\n1,2\n", layout)) == [["1", "2"]]


def test_one_column_of_new_rows(read_content):
    layout = Layout(("my x", "y"))
    assert get_rows(read_content("my x\n1,5\n\n2,5\n3,5\n\n", layout)) == [
        ["1,5"],
        [""],
        ["2,5"],
        ["3,5"],
    ]
    assert get_rows(read_content("my x\nhello you\nbuy now\n", layout)) == [
        ["hello you"],
        ["buy now"],
    ]
    assert get_rows(read_content("1.5\n2.5\n", layout)) == [["1.5"], ["2.5"]]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        (",,\n,,\n", {}, "is empty"),
        ("a,b,y\n1,5,2,5,0\n2,5,3,1,1\n", {}, "Line 2 .* 5 cell"),
        ("id,pay,y\n1,2,234.5,0\n2,7,534.1,1\n", {}, "Line 2 .* needs quotes"),
        ('"a,y"\n"1,0"\n"3,1"\n', {}, "single column"),
        ("a,b\n", {}, "no data rows"),
        ("a,b\n1,2\n", {"skiprows": 5}, "data.skiprows"),
        ('[{"a": 1, "b": 2}]', {}, "not a table"),
        (bytes(range(256)) * 9, {}, "data.encoding"),
        ("a,b\n1,é\n".encode("cp1252"), {"encoding": "utf-8"}, "data.encoding"),
        (gzip.compress(PLAIN_CSV.encode())[:-30], {}, "truncated"),
        ("1," * 100_000 + "1\n", {}, "limit for a table is 100,000"),
        ("a", {"encoding": "klingon"}, "data.encoding"),
        ("a", {"delimiter": "::"}, "data.delimiter"),
        ("a", {"skiprows": -1}, "data.skiprows"),
        ("a", {"header": 2}, "data.header"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_errors_name_the_cause(read_content, content, options, message):
    with pytest.raises(InputError, match=message):
        read_content(content, **options)


def test_missing_file_and_empty_directory(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read_table(tmp_path / "none.csv")
    with pytest.raises(InputError, match="not a file"):
        read_table(tmp_path)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    notes=st.lists(st.text('ab ,;"\n\té', max_size=8), min_size=1, max_size=40),
    delimiter=st.sampled_from(",;|"),
    line_end=st.sampled_from(["\n", "\r\n"]),
    block_bytes=st.integers(1, 200),
)
def test_rows_are_independent_of_the_block_size(
    tmp_path_factory, notes, delimiter, line_end, block_bytes
):
    rows = [[str(n), str(n % 2), note] for n, note in enumerate(["a"] * 8 + notes)]
    path = tmp_path_factory.getbasetemp() / "cut.csv"
    text = format_csv([["n", "y", "note"], *rows], delimiter=delimiter, lineterminator=line_end)
    path.write_bytes((text + delimiter.join(["Total", "5", ""])).encode())
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(reader, "BLOCK_BYTES", block_bytes)
        patch.setattr(text_format, "SAMPLE_ROWS", 8)
        assert [row for batch in read_batches(path) for row in get_rows(batch)] == rows
        assert get_rows(read_table(path)[0]) == rows
