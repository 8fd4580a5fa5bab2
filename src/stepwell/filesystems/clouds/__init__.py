"""These modules hold what differs between the clouds: settings, credentials and listings."""
