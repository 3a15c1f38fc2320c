# Every row in every step.
name: full
