"""Digests of values, and what values hold and share."""
