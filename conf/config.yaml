# The keys that every choice of a group accepts. Those of one choice are in its own file.
# A null key is unset, or depends on the data or the solver. docs/configuration.md describes them.
defaults:
  - _self_
  - data: digits
  - model: auto
  - loss: cross_entropy
  - regularization: l2
  - batch: full
  - optimizer: auto
  - experiment: none
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none
  # The command prints its own help, and these take a seventh of Hydra's time to compose a config.
  - override hydra/help: null
  - override hydra/hydra_help: null

data:
  target: null # the last column; a list for multilabel
  formula: null # in R's notation, such as "y ~ ns(age, 3) + smoke * race"
  positive: null
  class_order: null # from lowest to highest; model=ordinal needs it for text labels
  features: null
  drop: null
  categorical: null
  numeric: null
  text: null
  reference: null
  weight: null
  weight_type: null # frequency or sampling; by default the weights decide
  trials: null
  offset: null
  group: null
  strata: null
  subpopulation: null # a 0/1 column; the rows with 0 leave the fit, but stay in the survey design
  missing: auto # complete cases without a penalty, else impute; or impute, drop, error, multiple
  imputations: null # for missing=multiple: 20, or the percentage of incomplete rows if larger
  missing_values: null # the tokens that mark a missing cell, such as [NA, -99]
  ignore_case: null # by default each column decides
  decimal: null
  dayfirst: null
  test_path: null
  test_labels_path: null
  validation_path: null
  validation_labels_path: null
  test_size: 0.2
  stratify: true
  split_seed: 0
  stream: auto # true keeps the rows in a cache on disk; auto does if they would not fit in memory
  cache_dir: null # TMPDIR, or else /var/tmp
  validation_size: null # 0.1 with trainer.patience, else 0; a sweep holds out 0.2 to rank its jobs

features:
  scale: auto
  degree: 1
  ngrams: [1, 1] # the shortest and longest word n-grams of a text column
  char_ngrams: null # such as [2, 4]
  min_count: null # pools rarer levels and omits rarer tokens; by default a token needs 2 rows
  hash_bits: null # hashes a category with more than 2^hash_bits levels

model:
  class_weight: null
  fit_intercept: true
  threshold: 0.5 # or tuned for f1, balanced_accuracy or cost:RATIO

regularization:
  bounds: null # {age: [0, null]}

# For regularization.strength=auto, for tuning model.threshold, and for cross-validated scores.
cv:
  evaluate: null # true reports cross-validated scores; so does cv.folds with nothing to tune
  folds: 5
  scheme: stratified # keeps each data.group in one fold; or time
  time: null # the column that orders the rows in time; it implies scheme=time
  seed: 0
  metric: log_loss
  rule: best # or one_se
  strengths: 30 # how many to try, or a list of them
  l1_ratios: null # a list, with regularization=elastic_net

optimizer:
  tol: null # the solver's own; 0 runs every epoch

trainer:
  epochs: null # the solver's own limit
  device: auto
  dtype: auto
  seed: 0
  patience: null
  checkpoint_every: null
  resume: null
  init_from: null

report:
  plots: auto # true, but in a sweep only for the best job
  html: true
  intervals: null # wald, or profile with regularization=firth
  covariance: null # model, or robust with class weights; or cluster
  unit_increments: null # {age: 10} gives the manuscript table's odds ratio per 10 units
  crude: auto # crude odds ratios in that table; auto omits them for a large model
  bootstrap_resamples: 0 # resamples that correct the training scores for optimism
  confidence_level: 0.95
  exposure: null # a column, for its adjusted risks and odds ratios in contrasts.csv
  term_tests: null # likelihood_ratio, or wald for robust errors and very large fits
  tensorboard: false
  tracker: null # mlflow, or {_target_: module.Class}

hydra:
  run:
    # Microseconds keep apart runs that start together.
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}_sweep
  # A job saves its own config and log, once it knows that the directory holds no other run's.
  output_subdir: null
