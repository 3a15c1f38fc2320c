# One output per class. On two classes it is the sigmoid model.
head: softmax
