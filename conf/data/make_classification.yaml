# The arguments of sklearn.datasets.make_classification, with its defaults and a fixed seed.
name: make_classification
n_samples: 100
n_features: 20
n_informative: 2
n_redundant: 2
n_repeated: 0
n_classes: 2
n_clusters_per_class: 2
weights: null
flip_y: 0.01
class_sep: 1.0
hypercube: true
shift: 0.0
scale: 1.0
shuffle: true
random_state: 0
