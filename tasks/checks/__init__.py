"""Pinning what a recipe names, and refusing or warning of what would go wrong."""
