from stepwell.fingerprint.options import library_options, option_parts, settings_made  # moved

__all__ = ["library_options", "option_parts", "settings_made"]
