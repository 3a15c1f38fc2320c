_target_: torchlogreg.solvers.optimizers.Lbfgs
