"""Defaults that the command and the Python interface share."""

CHUNK_SIZE = 200
"""Prompts between two checks of the counts."""

TEXT_WINDOW = 512
"""Tokens in each piece of a plain text file, as in llama-imatrix."""
