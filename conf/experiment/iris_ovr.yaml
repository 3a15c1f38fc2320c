# @package _global_
# One-vs-rest on quadratic terms, with a light L1 penalty. Test accuracy 0.94.
defaults:
  - override /data: iris
  - override /model: ovr
  - override /regularization: l1

data:
  test_size: 0.3333333333333333
  stratify: false
  split_seed: 8
features:
  scale: standard
  degree: 2
regularization:
  C: 100
