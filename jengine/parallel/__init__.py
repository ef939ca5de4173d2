"""The mesh, where weights lie on it, and every collective."""
