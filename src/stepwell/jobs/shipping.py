"""This module has moved."""

from stepwell.jobs.shipment import Shipment  # moved

__all__ = ["Shipment"]
