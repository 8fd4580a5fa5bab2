"""Stepwell: a step is reused exactly when nothing it read has changed."""
