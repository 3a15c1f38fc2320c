"""Methods that minimise an objective, one step at a time."""
