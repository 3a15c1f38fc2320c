# Proportional odds, for classes in the order of data.class_order. On two it is the sigmoid model.
head: ordinal
