"""vLLM's load balancer on CPU ranks: its own state, policy and exchange of weights.

Only the kernel that picks a replica and the CUDA timers have stand-ins.
"""

import torch
from vllm.distributed.eplb.eplb_state import EplbState
from vllm.model_executor.layers.fused_moe.router import base_router
from vllm.v1.worker import cpu_model_runner

from helpers.workers.probe_workers import Idle, NanPaddingCpuWorker


class Timer(Idle):
    def elapsed_time(self, _):
        return 0


def pick_replicas(topk_ids, expert_load_view, logical_to_physical_map, logical_replica_count, **_):
    turns = torch.arange(len(topk_ids))[:, None] % logical_replica_count[topk_ids]
    physical = logical_to_physical_map[topk_ids, turns]
    expert_load_view += torch.bincount(physical.flatten(), minlength=len(expert_load_view))
    return physical.to(topk_ids.dtype)


class BalancingWorker(NanPaddingCpuWorker):
    def load_model(self, **keywords):
        torch.cuda.Event = Timer
        base_router.eplb_map_to_physical_and_record = pick_replicas
        attach, self.placements = cpu_model_runner.attach_capture, set()

        def balance_first(runner):
            """In the order of the GPU's runner."""
            runner.eplb_state = state = EplbState(runner.parallel_config, runner.device)
            state.add_model(runner.model, runner.model_config)
            for weights in runner.model.expert_weights:  # Gloo has no FP8
                weights[:] = [weight.view(torch.uint8) for weight in weights]
            (balanced,) = state.model_states.values()
            balanced.expert_buffer[:] = [b.view(torch.uint8) for b in balanced.expert_buffer]
            return attach(runner)

        cpu_model_runner.attach_capture = balance_first
        super().load_model(**keywords)

    def execute_model(self, *arguments):
        (state,) = self.model_runner.eplb_state.model_states.values()
        self.placements.add(str(state.physical_to_logical_map.tolist()))
        return super().execute_model(*arguments)

    def placements_used(self):
        return len(self.placements)
