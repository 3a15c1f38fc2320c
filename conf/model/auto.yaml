# Sigmoid for two classes or several targets, else softmax.
head: auto
