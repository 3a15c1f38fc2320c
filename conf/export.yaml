run: null # a run directory, its model.safetensors, or a sweep's directory for its best run
output: null
format: null # onnx, sql or python; by default that of the suffix of output
# For format=sql.
dialect: null # sqlite (the default), duckdb or postgresql
table: null # the table or view to score: input by default
keep: null # columns of the table to return with the predictions
