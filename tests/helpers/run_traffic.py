"""Send the traffic through an engine in a process of its own. It also runs on stock vLLM.

python run_traffic.py MODEL OUT ENGINE_ARGUMENTS_AS_JSON
"""

import json
import os
import sys
from pathlib import Path

from helpers import traffic


def main(model, out, arguments):
    import vllm

    capturing = any(k.startswith("VLLM_CALIB_CAPTURE") and v == "1" for k, v in os.environ.items())
    listening = "worker_extension_cls" in arguments
    worker = arguments.get("worker_cls", "")
    batches = getattr(traffic, arguments.pop("traffic", "batches"))()
    found = {"version": vllm.__version__}
    with traffic.engine(model, **arguments) as llm:
        if capturing:
            found["at_start"] = traffic.counted(llm)
        if listening:
            llm.collective_rpc("listen")
        found["results"] = traffic.send(llm, batches)
        if listening:
            llm.collective_rpc("save_heard", args=(str(out / "heard.pt"),))
        if capturing and "VLLM_CALIB_OUTPUT_DIR" not in os.environ:
            from vllm_calib import save_run

            save_run(llm, out)
        if worker:
            found["steps"], *_ = llm.collective_rpc("recorded_steps")
        if "Twin" in worker:
            (found["twins"],) = llm.collective_rpc("twin_differences")
    (out / "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3]))
