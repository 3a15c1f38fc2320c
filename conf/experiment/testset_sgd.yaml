# @package _global_
# Stochastic descent on raw columns. Intercept 5.3132836, weights 0.5754196 and -0.7733515.
defaults:
  - override /data: testSet
  - override /model: sigmoid
  - override /regularization: none
  - override /batch: single
  - override /optimizer: sgd

data:
  test_size: 0
features:
  scale: none
batch:
  shuffle: false
optimizer:
  lr: 0.001
  tol: 0
trainer:
  epochs: 1000
