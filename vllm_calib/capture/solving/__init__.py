"""Compressing, inside a worker: a stage's inputs are gathered, used and dropped on the device."""
