# Maximum likelihood. Each category loses a reference level.
name: none
