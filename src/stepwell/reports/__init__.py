"""This package reads stored runs for users, and shows the progress of a running one.

Commands such as `stepwell show` use it, so it imports lazily whatever only a run needs.
"""
