"""This package reads stepwell.yaml, with its profiles and compute targets."""
