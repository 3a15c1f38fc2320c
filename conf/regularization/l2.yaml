name: l2
C: 1.0
strength: null # replaces 1 / (C * total weight); auto cross-validates it
factors: null # {age: 0}
