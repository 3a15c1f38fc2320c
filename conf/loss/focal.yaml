# Cross-entropy that down-weights well-classified rows.
_target_: torchlogreg.model.losses.Focal
gamma: 2.0
