"""Plain data that every layer shares. Imports nothing of ours."""
