"""Detection of separation, where the maximum-likelihood estimate does not exist."""
