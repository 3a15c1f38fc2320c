# One row a step.
name: single
shuffle: true
