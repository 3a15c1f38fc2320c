# @package _global_
# Plain gradient descent in the plane. Scaled weights 3.45412 and 4.42197, intercept -1.98797.
defaults:
  - override /data: make_classification
  - override /model: sigmoid
  - override /regularization: none
  - override /batch: full
  - override /optimizer: sgd

data:
  n_samples: 200
  n_features: 2
  n_informative: 2
  n_redundant: 0
  n_clusters_per_class: 1
  random_state: 78
  test_size: 0
features:
  scale: standard
optimizer:
  lr: 0.1
  tol: 0
trainer:
  epochs: 15501
