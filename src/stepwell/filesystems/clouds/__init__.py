"""What differs between the clouds: settings, credentials and the request that lists."""
