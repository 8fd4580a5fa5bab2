"""`stepwell exec` runs any command as a pipeline of one step."""
