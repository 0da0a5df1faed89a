"""The panels. Only this folder imports widgets."""
