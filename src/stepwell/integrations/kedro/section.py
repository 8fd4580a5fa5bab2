"""This module has moved."""

from stepwell.integrations.kedro.format import Kedro as Kedro  # moved
