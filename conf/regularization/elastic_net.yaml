name: elastic_net
C: 1.0
strength: null # replaces 1 / (C * total weight); auto cross-validates it
factors: null # {age: 0}
l1_ratio: 0.5
