"""This package has the Python hooks, and the journal that they share with the Linux tracer.

Child interpreters load it by path and under another name. They may lack Stepwell's dependencies,
and may be as old as Python 3.10. So it imports only the standard library and `libraries`, which
keeps to the same rule, and its imports are relative.
"""
