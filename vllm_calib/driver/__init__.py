"""Takes data through the engine, checks the counts, and stores the result."""
