"""Protocols, episodes, spaces, random streams, settings and errors."""
