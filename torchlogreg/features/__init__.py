"""Table to matrix: column types, encoders and scaling."""
