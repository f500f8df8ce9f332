"""An engine's life, seen from outside it."""
