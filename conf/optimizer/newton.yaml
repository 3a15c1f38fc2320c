_target_: torchlogreg.solvers.optimizers.Newton
