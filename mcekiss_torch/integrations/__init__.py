"""Adapters that inherit from other libraries. Import the one you need: `pml` or `sklearn`."""
