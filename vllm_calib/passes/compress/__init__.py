"""From a model to a smaller checkpoint, in one go."""
