"""This package is the read-only server behind `stepwell ui`. Its page lies in `static`."""
