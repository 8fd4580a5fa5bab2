from stepwell.integrations.exports.planner import ExportPlanner as Planner  # moved
from stepwell.integrations.exports.planner import ExportRequest as Wish  # moved

__all__ = ["Planner", "Wish"]
