"""From a data file to token ids."""
