"""From command-line overrides to a `RunConfig`. No other package imports Hydra."""
