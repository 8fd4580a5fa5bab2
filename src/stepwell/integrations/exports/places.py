from stepwell.integrations.exports.targets import exported_target_type  # moved

__all__ = ["exported_target_type"]
