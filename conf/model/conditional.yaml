# Conditional logistic regression within each group of data.group, such as a matched set.
head: conditional
