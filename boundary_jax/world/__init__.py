"""This package generates a world with a known boundary, and a tiny model that knows part of it. See docs/world.md."""
