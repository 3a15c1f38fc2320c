# 100 points in the plane, 2 classes, from Machine Learning in Action. Downloaded on first use.
name: testSet
