"""What a user asks for: the public functions, and the work behind the commands."""
