"""This module has moved."""

from stepwell.integrations.shipyard.format import Shipyard as Shipyard  # moved
