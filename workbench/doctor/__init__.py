"""Checks that give findings, and the repairs that they offer."""
