# @package _global_
# Odds ratios with standard errors, p-values and intervals: no penalty, and no rows held out.
defaults:
  - override /regularization: none

data:
  test_size: 0
