_target_: torchlogreg.solvers.optimizers.Adam
lr: null # a tuned, decaying rate
betas: [0.9, 0.999]
eps: 1.0e-8
schedule: null
