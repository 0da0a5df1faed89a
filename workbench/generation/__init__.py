"""Writing text token by token: the key-value cache, the loop that uses it, and their checks and timing."""
