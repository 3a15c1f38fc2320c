"""Each `engine` exports a model, and runs the exported file on an Arrow table."""

import csv
import io
import os
import runpy
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from datetime import date
from importlib.util import find_spec
from pathlib import Path

import duckdb
import numpy as np
import onnx
import pyarrow as pa
import pytest
from onnx.reference import ReferenceEvaluator

from torchlogreg.predictor.export import export_model

SQL_TYPES = {
    "double": "DOUBLE PRECISION",
    "int32": "INTEGER",
    "int64": "BIGINT",
    "bool": "BOOLEAN",
    "date32[day]": "DATE",
}


def quote_name(name):
    return '"' + name.replace('"', '""') + '"'


def format_create_table(table, name):
    columns = (f"{quote_name(f.name)} {SQL_TYPES.get(str(f.type), 'TEXT')}" for f in table.schema)
    return f"CREATE TABLE {quote_name(name)} ({', '.join(columns)})"


def list_rows(table):
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))


class SqlEngine:
    def query(self, model, table, name="input", **options):
        """Return the result's column names and rows."""
        path = self.directory / "model.sql"
        export_model(model, path, dialect=self.dialect, table=name, **options)
        return self.execute(path.read_bytes().decode(), table, name)

    def score(self, model, data):
        """Return the probabilities, with NaN in a rejected row, and the predictions as text."""
        names, rows = self.query(model, data)
        columns = dict(zip(names, zip(*rows, strict=True), strict=True))
        probabilities = [columns[f"p_{label}"] for label in model.classes_ if model.probabilistic]
        return np.array(probabilities, float).T, list(columns["prediction"])


class SqliteEngine(SqlEngine):
    dialect = "sqlite"

    def execute(self, query, table, name):
        rows = [[str(c) if isinstance(c, date) else c for c in row] for row in list_rows(table)]
        with closing(sqlite3.connect(":memory:")) as connection:
            connection.execute(format_create_table(table, name))
            parameters = ", ".join("?" * table.num_columns)
            connection.executemany(f"INSERT INTO {quote_name(name)} VALUES ({parameters})", rows)
            cursor = connection.execute(query)
            return [column[0] for column in cursor.description], cursor.fetchall()


class DuckdbEngine(SqlEngine):
    dialect = "duckdb"

    def execute(self, query, table, name):
        with duckdb.connect(config={"threads": 1}) as connection:
            connection.register("arrow_rows", table)
            connection.execute(f"CREATE TABLE {quote_name(name)} AS FROM arrow_rows")
            cursor = connection.execute(query)
            return [column[0] for column in cursor.description], cursor.fetchall()


class PostgresqlEngine(SqlEngine):
    dialect = "postgresql"

    def execute(self, query, table, name):
        def format_cell(cell):
            return "NULL" if cell is None else "'" + str(cell).replace("'", "''") + "'"

        rows = ", ".join(f"({', '.join(map(format_cell, row))})" for row in list_rows(table))
        insert = f"INSERT INTO {quote_name(name)} VALUES {rows}"
        script = f"BEGIN; {format_create_table(table, name)}; {insert}; {query}; ROLLBACK"
        process = subprocess.run(self.client, input=script.encode(), capture_output=True, env={})
        assert not process.returncode, process.stderr.decode()
        names, *rows = csv.reader(io.StringIO(process.stdout.decode(), newline=""))
        return names, [[None if cell == "(null)" else cell for cell in row] for row in rows]


class PythonEngine:
    def score(self, model, data):
        export_model(model, self.directory / "model.py")
        module = runpy.run_path(self.directory / "model.py")
        probabilities, predictions = np.full((len(data), len(model.classes_)), np.nan), []
        for index, row in enumerate(data.to_pylist()):
            try:
                prediction = module["predict"](row)
            except ValueError:
                predictions.append(None)
                continue
            if model.target.multilabel:
                prediction = "|".join(model.classes_[np.array(prediction, bool)])
            predictions.append(str(prediction))
            if model.probabilistic:
                probabilities[index] = module["predict_proba"](row)
        return probabilities, predictions


class OnnxEngine:
    def score(self, model, data):
        export_model(model, path := self.directory / "model.onnx")
        graph_model, inputs = onnx.load(path), {}
        onnx.checker.check_model(graph_model, full_check=True)
        for graph_input in graph_model.graph.input:
            column = data[graph_input.name]
            if graph_input.type.tensor_type.elem_type == onnx.TensorProto.STRING:
                cells = np.array(column.cast(pa.string()).fill_null("").to_pylist(), object)
            else:
                column = column.cast(pa.int32()) if pa.types.is_date(column.type) else column
                cells = np.array(column.to_pylist(), float)
            inputs[graph_input.name] = cells[:, None]
        *probabilities, predictions = self.run(graph_model, inputs)
        is_rejected = np.isnan(probabilities[0][:, 0]) if probabilities else False
        predictions = np.where(is_rejected, None, predictions[:, 0]).tolist()
        return probabilities[0] if probabilities else None, predictions

    def run(self, graph_model, inputs):
        if find_spec("onnxruntime"):
            from onnxruntime import InferenceSession

            return InferenceSession(graph_model.SerializeToString()).run(None, inputs)
        with np.errstate(all="ignore"):
            return ReferenceEvaluator(graph_model).run(None, inputs)


@pytest.fixture(scope="session")
def postgresql_client():
    """Start a private server on a Unix socket, and yield the `psql` command that connects to it."""
    initdb = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    if initdb is None:
        pytest.skip("PostgreSQL is not installed")
    programs = Path(initdb).resolve().parent
    # PostgreSQL refuses to run as root, and pytest's directories are private to their owner.
    user = "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as directory:

        def run_program(name, *arguments):
            command = [programs / name, "-D", f"{directory}/data", *arguments]
            subprocess.run(command, user=user, cwd=directory, env={}, check=True)

        if user:
            shutil.chown(directory, user)
        run_program("initdb", "-U", "test", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        options = f"-k {directory} -c listen_addresses='' -c fsync=off"
        run_program("pg_ctl", "-o", options, "-l", f"{directory}/log", "-w", "start")
        try:
            connection = f"host={directory} user=test dbname=postgres client_encoding=UTF8"
            options = ["-Xq", "--csv", "-P", "null=(null)", "-v", "ON_ERROR_STOP=1"]
            yield [programs / "psql", *options, connection]
        finally:
            run_program("pg_ctl", "-m", "immediate", "stop")


SQL_ENGINES = [SqliteEngine, DuckdbEngine, pytest.param(PostgresqlEngine, marks=pytest.mark.slow)]


def create_engine(request, directory):
    engine = request.param()
    engine.directory = directory
    if isinstance(engine, PostgresqlEngine):
        engine.client = request.getfixturevalue("postgresql_client")
    return engine


@pytest.fixture(params=[*SQL_ENGINES, PythonEngine, OnnxEngine])
def engine(request, tmp_path):
    return create_engine(request, tmp_path)


@pytest.fixture(params=[*SQL_ENGINES, PythonEngine])
def dynamic_engine(request, tmp_path):
    """An engine whose numeric columns may hold text."""
    return create_engine(request, tmp_path)


@pytest.fixture(params=SQL_ENGINES)
def sql_engine(request, tmp_path):
    return create_engine(request, tmp_path)
