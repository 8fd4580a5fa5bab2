"""This module has moved."""

from stepwell.loading.secret_search import note_arguments as note_arguments  # moved
