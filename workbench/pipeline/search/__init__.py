"""The search for the fastest, or smallest, model within a budget of quality."""
