"""Losing one of two replicas."""

import os
import signal

import psutil

# Each replica's engine then runs in its actor, which saves starting another process.
QUICK = {"VLLM_ENABLE_V1_MULTIPROCESSING": 0}


def kill_a_replica():
    actors = [p for p in psutil.Process().children(True) if p.name().startswith("ray::Replica")]
    assert len(actors) == 2
    os.kill(actors[0].pid, signal.SIGKILL)
