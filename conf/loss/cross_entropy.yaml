_target_: torchlogreg.model.losses.CrossEntropy
