"""Runs inside vLLM on a CPU, and has it return each token's experts.

vLLM 0.32 connects its code for that only to its second model runner, which needs Triton. These two classes connect the
same code to the first runner, so a reply has the same form as from a GPU.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
from vllm.distributed.aux_output_connector.connector import AuxOutputSchedulerConnector
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.worker.cpu_worker import CPUWorker


class RoutingScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.aux_output_connector = AuxOutputSchedulerConnector()


class RoutingWorker(CPUWorker):
    def initialize_from_config(self, kv_cache_config: Any) -> None:
        super().initialize_from_config(kv_cache_config)
        self._connector = get_aux_output_connector(self.get_model(), self.vllm_config, kv_cache_config)

    def execute_model(self, scheduler_output: Any) -> Any:
        self._connector.begin_step(scheduler_output.aux_output_connector_metadata)
        self._scheduled_tokens = scheduler_output.num_scheduled_tokens
        return super().execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        batch = self.model_runner.input_batch
        ids = list(batch.req_ids)
        as_in_second_runner = SimpleNamespace(
            req_ids=ids,
            query_start_loc_np=np.cumsum([0, *(self._scheduled_tokens[request] for request in ids)]),
            num_computed_tokens_np=batch.num_computed_tokens_cpu[: len(ids)].copy(),
        )
        output = super().sample_tokens(grammar_output)
        if pending := self._connector.prepare_output(as_in_second_runner):  # only on the first tensor-parallel rank
            sampled = np.array([len(output.sampled_token_ids[output.req_id_to_index[request]]) for request in ids])
            pending.enqueue_cpu_copy(num_sampled=sampled, num_rejected=np.zeros_like(sampled))
            output.aux_output_connector_output = pending.process_output()
        return output
