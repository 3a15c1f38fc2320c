# An exact solver for batch=full, else a tuned first-order one.
# Given lr, momentum or schedule, it is optimizer=sgd.
_target_: torchlogreg.solvers.optimizers.Auto
