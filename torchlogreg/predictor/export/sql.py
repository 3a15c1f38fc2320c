"""Writes a model as one SELECT, in which each subquery computes variables for later ones."""

import csv
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import batched, groupby
from typing import Any

from torchlogreg.errors import InputError
from torchlogreg.formatting import format_list
from torchlogreg.predictor.export.cells import DynamicCellReader, translate_glob
from torchlogreg.predictor.export.dialects import DIALECTS, SqlDialect
from torchlogreg.predictor.export.expressions import Expression, Linear, Node, call
from torchlogreg.predictor.export.levels import WHITESPACE, LevelRules
from torchlogreg.predictor.export.program import build_program
from torchlogreg.predictor.export.source import Code, SourceEmitter
from torchlogreg.predictor.predictor import Predictor

# A longer sum is written as a tree, and a longer CASE as a search tree.
_MAX_TERM_COUNT = 32
# Engines compile a CASE in quadratic time, so a longer table is packed into strings.
_MAX_UNPACKED_COUNT = 256
_SEPARATORS = {"+": " + ", "*": " * ", "concat": " || ", "and": " AND ", "or": " OR "}
# A noncharacter, which no text contains.
_MARKER = "\ufdd0"


def export_sql(predictor: Predictor, dialect: str, table: str, keep: Sequence[str]) -> str:
    """Return a query for the columns `keep`, `prediction` and each `p_<label>` of `table`."""
    program = build_program(predictor, _SqlCellReader())
    outputs = [(name, call("input", data=name)) for name in keep] + [
        ("prediction", program.prediction)
    ]
    if program.multilabel:
        outputs += zip((f"prediction_{x}" for x in program.labels), program.decisions, strict=True)
    outputs += zip((f"p_{label}" for label in program.labels), program.probabilities, strict=False)
    output_names = [name for name, _ in outputs]
    _check_names(program.input_names, output_names, dialect)
    emitter = _SqlEmitter(DIALECTS[dialect])
    results = emitter.emit([expression for _, expression in outputs])
    stages = _plan_stages(emitter.variables, results, emitter.dialect.max_column_count)
    if (width := max(len(outputs), *map(len, stages))) > emitter.dialect.max_column_count:
        raise InputError(
            f"The model needs {width:,} columns at once, and dialect={dialect} allows "
            f"{emitter.dialect.max_column_count:,}. Use dialect=duckdb, or another format."
        )
    # A schema precedes a period. Quotes protect a period within a name.
    parts = next(csv.reader([table], delimiter=".")) if "." in table else [table]
    source = ".".join(map(_quote_name, parts)) + " AS source"
    prefix, subqueries = "stage" + "_" * table.lower().startswith("stage_") + "_", []
    for number, columns in enumerate(stages, 1):
        select = _format_select(columns, source) + emitter.dialect.optimization_fence
        subqueries.append(f"{(source := f'{prefix}{number}')} AS (\n{select}\n)")
    columns = [f"{c.text} AS {_quote_name(n)}" for n, c in zip(output_names, results, strict=True)]
    return f"WITH {', '.join(subqueries)}\n{_format_select(columns, source)}\n"


def _check_names(input_names: list[str], output_names: list[str], dialect: str) -> None:
    if invalid := [name for name in input_names + output_names if "\0" in name]:
        raise InputError(f"A SQL name cannot hold a NUL character, as {format_list(invalid)} does.")
    if repeated := [name for name, count in Counter(output_names).items() if count > 1]:
        raise InputError(f"keep names {format_list(repeated)}, which the query already returns.")
    if not DIALECTS[dialect].has_case_sensitive_names:
        counts = Counter(name.encode().lower() for name in input_names)
        if ambiguous := [name for name in input_names if counts[name.encode().lower()] > 1]:
            raise InputError(
                f"The columns {format_list(ambiguous)} differ only in case, which "
                f"dialect={dialect} ignores. Rename them, and train again."
            )


def _quote_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _format_select(columns: list[str], source: str) -> str:
    return "SELECT\n  " + ",\n  ".join(columns) + f"\nFROM {source}"


def _plan_stages(
    variables: Mapping[str, Code], results: list[Code], max_column_count: int
) -> list[list[str]]:
    """Return the select list of each subquery: its new variables, and those that later ones read.

    If that would exceed `max_column_count`, the variables are evaluated in consecutive batches, so
    that the intermediate values of only some source columns exist at once.
    """
    for batch_size in len(variables), 2048, 512, 128:
        first_stages: dict[str, int] = {}
        for batch in batched(variables.items(), batch_size):
            start = max(first_stages.values(), default=0)
            for name, code in batch:
                # Only the first stage, which reads the table, has variables that read no others.
                stages_read = [first_stages[variable] for variable in code.variables]
                first_stages[name] = max([start, *stages_read]) + 1 if stages_read else 0
        stage_count = max(first_stages.values()) + 1
        last_reads = {name: stage_count for code in results for name in code.variables}
        for name, code in variables.items():
            for variable in code.variables:
                last_reads[variable] = max(last_reads.get(variable, 0), first_stages[name])
        stages: list[list[str]] = [[] for _ in range(stage_count)]
        for name, code in variables.items():
            stages[first_stages[name]].append(f"{code.text} AS {name}")
            for stage in stages[first_stages[name] + 1 : last_reads[name]]:
                stage.append(name)
        if max(map(len, stages)) <= max_column_count:
            break
    return stages


class _SqlCellReader(DynamicCellReader):
    """Substitutes the characters that matter to a column, since SQL lacks Unicode case folding."""

    def normalize_text(self, text: Expression, rules: LevelRules) -> Expression:
        substitutions = dict.fromkeys(WHITESPACE.replace(" ", ""), " ") | rules.width_substitutions
        text = _substitute(text, substitutions, text)
        for decomposed, letter in rules.compositions.items():
            text = call("replace", text, decomposed, letter)
        for old, new in (" ", f" {_MARKER}"), (f"{_MARKER} ", ""), (_MARKER, ""):
            text = call("replace", text, old, new)
        # `trim` alone would be repeated at each use.
        return call("concat", call("trim", text, data=" "))

    def fold_case(self, text: Expression, rules: LevelRules) -> Expression:
        return _substitute(text, rules.case_substitutions, call("lower", text))


def _substitute(text: Expression, substitutions: dict[str, str], ascii_result: Expression) -> Node:
    """Replace each character in `substitutions`. For printable ASCII, return `ascii_result`."""
    single = {old: new for old, new in substitutions.items() if len(new) == 1}
    translated = call("translate", text, "".join(single), "".join(single.values()))
    result = call("case", call("glob", text, data="*[^ -~]*"), translated, ascii_result)
    for old, new in substitutions.items():
        result = result if old in single else call("replace", result, old, new)
    return result


class _SqlEmitter(SourceEmitter):
    def __init__(self, dialect: SqlDialect) -> None:
        super().__init__()
        self.dialect = dialect

    def format_constant(self, value: float | str | None) -> str:
        if value is None:
            return "NULL"
        if isinstance(value, str):
            return self._format_text(value)
        if math.isinf(value):
            return "-" * (value < 0) + self.dialect.infinity
        # DuckDB reads a literal without an exponent as a DECIMAL.
        return repr(value) + "e0" * (isinstance(value, float) and "e" not in repr(value))

    def _format_text(self, text: str) -> str:
        # Backslashes and control characters become code points, which no setting reinterprets.
        pieces = []
        for is_plain, run in groupby(text, lambda c: c.isprintable() and c != "\\"):
            if is_plain:
                pieces.append("'" + "".join(run).replace("'", "''") + "'")
            else:
                pieces += [f"{self.dialect.character_function}({ord(c)})" for c in run]
        return _join(pieces or ["''"], " || ")

    def list_repeated_arguments(self, node: Node) -> Sequence[Expression]:
        if node.operation == "lookup":
            return node.arguments[:1] if len(node.data) > _MAX_TERM_COUNT else ()
        if node.operation == "coalesce":
            # DuckDB plans a sum of many long expressions in quadratic time.
            return node.arguments
        if node.operation == "linear":
            return node.arguments[node.data.weight.shape[1] :]
        template = self.dialect.templates.get(node.operation, "")
        return (
            node.arguments if node.operation != "is_decimal" and template.count("{0}") > 1 else ()
        )

    def format_node(self, node: Node, arguments: list[Any]) -> Any:
        match node.operation:
            case "input":
                # SQLite would read an unqualified name that the table lacks as a string.
                return f"source.{_quote_name(node.data)}"
            case "invalid":
                return self.dialect.infinity
            case "max":
                return _join(arguments, ", ", self.dialect.max_function)
            case "case":
                pairs = batched(arguments[:-1], 2)
                branches = " ".join(f"WHEN {condition} THEN {value}" for condition, value in pairs)
                return f"CASE {branches} ELSE {arguments[-1]} END"
            case "lookup":
                return self._format_lookup(arguments[0], node.data, arguments[1])
            case "linear":
                return node.data, arguments
            case "element":
                linear, operands = arguments[0]
                return self._format_element(linear, operands, node.data)
            case operation if operation in _SEPARATORS:
                return _join(arguments, _SEPARATORS[operation])
        items = node.data if isinstance(node.data, list) else [node.data]
        regex = translate_glob(node.data) if node.operation == "glob" else ""
        return self.dialect.templates[node.operation].format(
            *arguments,
            data=", ".join(map(self.format_constant, items)),
            regex=self.format_constant(regex),
        )

    def _format_element(self, linear: Linear, arguments: list[str], output_index: int) -> str:
        weights = linear.weight[output_index].tolist()
        features, indexes = arguments[: len(weights)], arguments[len(weights) :]
        terms = [f"{self.format_constant(w)} * {x}" for w, x in zip(weights, features, strict=True)]
        for index, table in zip(indexes, linear.tables, strict=True):
            addends = dict(enumerate(table[:, output_index].tolist()))
            terms.append(f"CAST({self._format_lookup(index, addends, 'NULL')} AS DOUBLE PRECISION)")
        return _join(terms, " + ")

    def _format_lookup(self, key: str, table: dict[Any, Any], default: str) -> str:
        """Return a CASE, nested by key range if long. A join could reorder the rows."""
        constant = self.format_constant
        if len(table) <= _MAX_TERM_COUNT or None in table.values():
            return self._format_case(key, table, default)
        # The greatest key and the code of each range.
        ranges = []
        for keys in batched(sorted(table), 2 * _MAX_TERM_COUNT):
            entries = {k: table[k] for k in keys}
            is_packable = len(table) > _MAX_UNPACKED_COUNT and _is_packable(entries)
            format_range = self._format_packed if is_packable else self._format_case
            ranges.append((keys[-1], format_range(key, entries)))
        while len(ranges) > 1:
            groups, ranges = batched(ranges, _MAX_TERM_COUNT), []
            for group in groups:
                cases = (f"WHEN {key} <= {constant(last)} THEN {code}" for last, code in group)
                ranges.append((group[-1][0], f"CASE {' '.join(cases)} END"))
        return f"coalesce({ranges[0][1]}, {default})"

    def _format_case(self, key: str, table: dict[Any, Any], default: str = "NULL") -> str:
        constant = self.format_constant
        branches = " ".join(f"WHEN {constant(k)} THEN {constant(v)}" for k, v in table.items())
        return f"CASE {key} {branches} ELSE {default} END"

    def _format_packed(self, key: str, table: dict[Any, Any]) -> str:
        """Search a string of values and keys, delimited by double spaces, which no key has."""
        first_key, width = next(iter(table)), max(len(repr(value)) for value in table.values())
        is_text = isinstance(first_key, str)
        entries = (f"{v!r:>{width}}  <{k if is_text else int(k)}  >" for k, v in table.items())
        packed = self._format_text("".join(entries))
        text = key if is_text else f"CAST(CAST({key} AS BIGINT) AS TEXT)"
        position = f"{self.dialect.search_function}({packed}, '  <' || {text} || '  >')"
        value_type = "INTEGER" if isinstance(table[first_key], int) else "DOUBLE PRECISION"
        value = f"CAST(substr({packed}, NULLIF({position}, 0) - {width}, {width}) AS {value_type})"
        if is_text:
            return value
        is_integer = (
            f"{key} BETWEEN {int(first_key)} AND {int(max(table))} AND {key} = round({key})"
        )
        return f"CASE WHEN {is_integer} THEN {value} END"


def _is_packable(table: dict[Any, Any]) -> bool:
    """Return whether the keys are text or integers, and the values finite numbers."""
    has_exact_keys = all(isinstance(k, str) or (k == int(k) and abs(k) < 2**53) for k in table)
    return has_exact_keys and all(
        not isinstance(v, str) and math.isfinite(v) for v in table.values()
    )


def _join(terms: list[str], separator: str, function: str = "") -> str:
    """Join `terms` in nested groups, so that the depth of the parse tree is logarithmic."""
    while len(terms) > 1:
        groups = batched(terms, _MAX_TERM_COUNT)
        terms = [
            f"{function}({separator.join(group)})" if group[1:] else group[0] for group in groups
        ]
    return terms[0]
