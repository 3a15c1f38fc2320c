# A linear support-vector machine. It gives no probabilities.
_target_: torchlogreg.model.losses.Hinge
