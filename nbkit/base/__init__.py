"""What every other part stands on: argument checks, declared arguments and randomness."""
