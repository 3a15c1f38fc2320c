# @package _global_
# The rows and terms of iris_ovr, with the hinge loss and one shuffled row a step.
# Test accuracy 0.92 or more, as the median over trainer.seed=0 to 10.
defaults:
  - override /data: iris
  - override /model: ovr
  - override /loss: hinge
  - override /regularization: l1
  - override /batch: single
  - override /optimizer: sgd

data:
  test_size: 0.3333333333333333
  stratify: false
  split_seed: 8
features:
  scale: standard
  degree: 2
regularization:
  strength: 1.0e-4
optimizer:
  tol: 0
trainer:
  epochs: 1000
