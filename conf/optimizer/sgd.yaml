_target_: torchlogreg.solvers.optimizers.Sgd
lr: null # a tuned, decaying rate
momentum: 0.0
schedule: null
