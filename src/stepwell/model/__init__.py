"""This package holds the plain data and errors that all layers share. It imports none of them."""
