"""Adapters for real engines, one engine a module. Nothing else in the package imports an engine."""
