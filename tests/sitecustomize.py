"""Python runs this in each process that the tests start, since conftest puts it on PYTHONPATH."""

import gc

# At the default of 700, looking for garbage takes a fifth of the time of importing vLLM.
gc.set_threshold(100_000)
