"""The text of `--help`. Groups and keys come from the configs, so they are never out of date."""

from textwrap import fill

from torchlogreg.cli.config.catalog import SECTIONS, get_groups, get_train_keys

OVERVIEW = """\
Exact, fast logistic regression: from the file you have to a saved model and its predictions.

  torchlogreg train [key=value ...]
  torchlogreg predict run=RUN_DIR input=FILE [output=FILE]
  torchlogreg compare RUN_A RUN_B
  torchlogreg export run=RUN_DIR format=onnx|sql|python output=FILE
  torchlogreg --version
"""

_TRAIN = """\
Train a model, and write it with its scores and plots to a directory under outputs/.

Examples:
  torchlogreg train model=softmax data=digits
  torchlogreg train data=file data.path=churn.csv data.target=Churn
  torchlogreg train data.path="my data.xlsx" "data.drop=[id,full name]" regularization=l1
  torchlogreg train data=iris batch=mini batch.size=16 optimizer=sgd optimizer.lr=0.1
  torchlogreg train data=iris optimizer._target_=torch.optim.RMSprop optimizer.alpha=0.9
  torchlogreg train experiment=boundary_gd
  torchlogreg train data.path=churn.csv experiment=inference report.intervals=profile
  torchlogreg train data.path=churn.csv regularization=l1 regularization.strength=auto cv.folds=10
  torchlogreg train data.path=churn.csv model.threshold=f1 "regularization.bounds={{age:[0,null]}}"
  torchlogreg train -m data=iris model=sigmoid,softmax regularization.C=0.1,1,10
  torchlogreg train trainer.resume=RUN_DIR trainer.epochs=200

Groups, chosen as group=choice (the default is first):
{groups}

Keys, set as section.key=value (the last two rows are data keys of one choice):
{keys}

Options:
  -m, --multirun        run every combination of the values separated by commas, and rank them
  --cfg job [--resolve] print the config instead of training
  --config-dir DIR      also look there for choices, such as DIR/experiment/mine.yaml
  hydra.run.dir=DIR     write the results there

docs/configuration.md describes every key.
"""

PREDICT = """\
Score a file with a saved model. Columns are matched by name; if the target is among them, the
scores are printed too.

Examples:
  torchlogreg predict run=RUN_DIR input=new.csv output=scored.csv
  torchlogreg predict run=RUN_DIR input="new customers.xlsx" "keep=[id,name]" explain=3
  torchlogreg predict run=SWEEP_DIR input=new.npz output=scored.csv

Keys:
  run      a run directory, its model.safetensors, or a sweep's directory for its best run
  input    the rows to score, in any format that train reads
  output   the CSV to write (default: predictions.csv, unless that exists)
  keep     columns of the input to copy to the output
  explain  add this many of each row's largest contributions to the log-odds
  intervals
           true adds a confidence interval to each probability, after experiment=inference
  encoding, delimiter, header, skiprows, sheet, index_base
           how to read the input, where the guess is wrong
"""

COMPARE = """\
Compare two runs of one data file on the rows that they share.

  torchlogreg compare RUN_A RUN_B

Two fits with p-values get AIC and BIC, and a likelihood-ratio test if one is nested in the other or
Vuong's test if not. Runs with test rows get a paired test of their log-loss.
"""

EXPORT = """\
Write a saved model, with its encoding, in a form that needs neither torchlogreg nor torch.

Examples:
  torchlogreg export run=RUN_DIR format=onnx output=model.onnx
  torchlogreg export run=RUN_DIR format=sql dialect=postgresql table=customers output=score.sql
  torchlogreg export run=RUN_DIR format=python output=model.py

Keys:
  run      a run directory, its model.safetensors, or a sweep's directory for its best run
  output   the file to write
  format   onnx, sql or python (default: from the suffix of output)
  dialect  for sql: sqlite (default), duckdb or postgresql
  table    for sql: the table or view to score (default: input)
  keep     for sql: columns of the table to return with the predictions
"""


def format_train_help() -> str:
    sections: dict[str, list[str]] = {name: [] for name in SECTIONS}
    for key, choices in get_train_keys().items():
        section, _, name = key.partition(".")
        is_choice_key = section == "data" and choices
        sections.setdefault(f"data={choices[0]}" if is_choice_key else section, []).append(name)
    return _TRAIN.format(groups=_format_rows(get_groups()), keys=_format_rows(sections))


def _format_rows(rows: dict[str, list[str]]) -> str:
    return "\n".join(
        fill(", ".join(items), 100, initial_indent=f"  {name:<26}", subsequent_indent=" " * 28)
        for name, items in rows.items()
    )
