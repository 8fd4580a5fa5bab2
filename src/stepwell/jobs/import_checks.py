"""This has moved."""

from stepwell.jobs.shipment import checked_body  # moved

__all__ = ["checked_body"]
