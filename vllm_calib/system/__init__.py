"""The machine: its GPUs, its files and its signals."""
