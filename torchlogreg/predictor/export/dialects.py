"""What differs between SQL engines: limits, and the templates of some operations."""

from typing import NamedTuple

from torchlogreg.predictor.export.cells import DECIMAL_PATTERN


class SqlDialect(NamedTuple):
    max_column_count: int
    # Ends a subquery that the planner must not inline, which would repeat shared expressions.
    optimization_fence: str
    infinity: str
    # The functions for a code point's character, the greatest number and a substring's position.
    character_function: str
    max_function: str
    search_function: str
    # By operation. `{0}` is the first argument, and `{data}` the node's data as SQL.
    templates: dict[str, str]
    has_case_sensitive_names: bool = False


_COMMON = {
    "-": "({0} - {1})",
    "/": "({0} / NULLIF({1}, 0))",
    "^": "CASE WHEN {0} > 0 OR ({0} = 0 AND {1} >= 0) OR ({0} < 0 AND {1} = round({1})) "
    "THEN power({0}, {1}) END",
    "log": "CASE WHEN {0} > 0 THEN ln({0}) END",
    "sqrt": "CASE WHEN {0} >= 0 THEN sqrt({0}) END",
    "exp": "exp({0})",
    "abs": "abs({0})",
    **{operator: f"({{0}} {operator} {{1}})" for operator in ("<", "<=", ">", ">=")},
    "==": "({0} = {1})",
    "is_null": "({0} IS NULL)",
    "not": "(NOT {0})",
    "coalesce": "coalesce({0}, {1})",
    "in": "({0} IN ({data}))",
    "trim": "trim({0}, {data})",
    "rtrim": "rtrim({0}, {data})",
    "replace": "replace({0}, {1}, {2})",
    "last_character": "right({0}, 1)",
    "translate": "translate({0}, {1}, {2})",
    "lower": "lower({0})",
    "to_text": "coalesce(CAST({0} AS TEXT), '')",
    "to_number": "CAST({0} AS DOUBLE PRECISION)",
}
_SQLITE = {
    "to_level_text": "CASE WHEN typeof({0}) = 'real' AND {0} = CAST({0} AS INTEGER) "
    "THEN CAST(CAST({0} AS INTEGER) AS TEXT) ELSE coalesce(CAST({0} AS TEXT), '') END",
    "is_native": "(typeof({0}) <> 'text')",
    "native_number": "CAST({0} AS REAL)",
    # The comparison converts text to a number only if all of it is one.
    "is_decimal": "({0} = CAST({0} AS NUMERIC))",
    "to_days": "coalesce(julianday({0}) - 2440587.5, 9e999)",
    "glob": "({0} GLOB {data})",
    "last_character": "substr({0}, -1)",
    "translate": "(WITH RECURSIVE scan(rest, result) AS (SELECT {0}, '' UNION ALL "
    "SELECT substr(rest, 2), result || substr(substr(rest, 1, 1) || {2}, "
    "instr({1}, substr(rest, 1, 1)) + 1, 1) FROM scan WHERE rest <> '') "
    "SELECT result FROM scan WHERE rest = '')",
}
_DUCKDB = {
    "to_level_text": "coalesce(CASE WHEN typeof({0}) IN ('DOUBLE', 'FLOAT') THEN "
    "regexp_replace(CAST({0} AS VARCHAR), '[.]0$', '') ELSE CAST({0} AS VARCHAR) END, '')",
    "is_native": "(typeof({0}) <> 'VARCHAR' AND typeof({0}) NOT LIKE 'ENUM%')",
    "native_number": "NULLIF(TRY_CAST({0} AS DOUBLE), CAST('NaN' AS DOUBLE))",
    "is_decimal": f"regexp_full_match({{0}}, '{DECIMAL_PATTERN}')",
    "to_number": "TRY_CAST({0} AS DOUBLE)",
    "to_days": "coalesce(epoch(CASE WHEN regexp_matches({0}, ':.*[Z+-]') "
    "THEN TRY_CAST({0} AS TIMESTAMPTZ) END) / 86400, epoch(TRY_CAST({0} AS TIMESTAMP)) / 86400, "
    "CAST('Infinity' AS DOUBLE))",
    "glob": "regexp_matches({0}, {regex}, 's')",
}
_POSTGRESQL = {
    # PostgreSQL raises an error on overflow and on underflow.
    "exp": "CASE WHEN {0} < -700 THEN 0 WHEN {0} > 700 THEN CAST('Infinity' AS DOUBLE PRECISION) "
    "ELSE exp({0}) END",
    # This collation makes `lower`, ranges and comparisons independent of the locale.
    **dict.fromkeys(
        ["to_text", "to_level_text"], "(coalesce(CAST({0} AS TEXT), '') COLLATE \"C\")"
    ),
    "is_native": "(pg_typeof({0}) NOT IN ('text'::regtype, 'varchar'::regtype, 'bpchar'::regtype))",
    # A cast through text compiles for a column of any type.
    "native_number": "CASE CAST({0} AS TEXT) WHEN 'true' THEN 1 WHEN 'false' THEN 0 "
    "WHEN 'NaN' THEN NULL ELSE CAST(CAST({0} AS TEXT) AS DOUBLE PRECISION) END",
    "is_decimal": f"({{0}} ~ '^{DECIMAL_PATTERN}$')",
    "to_days": "CASE WHEN {0} ~ ':.*[Z+-]' THEN date_part('epoch', CAST({0} AS TIMESTAMPTZ)) "
    "ELSE date_part('epoch', CAST({0} AS TIMESTAMP)) END / 86400",
    "glob": "({0} ~ {regex})",
}
_INFINITY = "CAST('Infinity' AS DOUBLE PRECISION)"
DIALECTS = {
    "sqlite": SqlDialect(
        2000, " LIMIT -1 OFFSET 0", "9e999", "char", "max", "instr", _COMMON | _SQLITE
    ),
    "duckdb": SqlDialect(10**6, "", _INFINITY, "chr", "greatest", "strpos", _COMMON | _DUCKDB),
    "postgresql": SqlDialect(
        1664, " OFFSET 0", _INFINITY, "chr", "greatest", "strpos", _COMMON | _POSTGRESQL, True
    ),
}
