# @package _global_
# Softmax by small batches. 1794 of the 1797 digits are right at the end.
defaults:
  - override /data: digits
  - override /model: softmax
  - override /regularization: none
  - override /batch: mini
  - override /optimizer: sgd

data:
  test_size: 0
features:
  scale: minmax
batch:
  size: 10
  shuffle: false
  drop_last: true
optimizer:
  # The same as 0.2 on a loss that is also averaged over the 10 classes.
  lr: 0.02
  tol: 0
trainer:
  epochs: 2001
