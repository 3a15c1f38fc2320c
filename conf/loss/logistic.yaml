# log(1 + exp(-y z)) with labels y of -1 and +1.
_target_: torchlogreg.model.losses.Logistic
