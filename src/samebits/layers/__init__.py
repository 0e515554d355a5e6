"""Modules that hold weights and call ops, and the `Batch` that they read."""
