"""Episodes, advantages and objectives."""
