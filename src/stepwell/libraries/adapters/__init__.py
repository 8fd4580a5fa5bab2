"""A module for each library, named as the library is imported. Each defines `ADAPTER`."""
