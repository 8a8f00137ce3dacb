"""For decoding.py, in vLLM's environment. It reads a list of prompts from each line, and prints the seconds they took.

vLLM runs in this process, with no HTTP, and with its prefix cache on.
"""

import json
import os
import sys
import time


def main(model: str, new_tokens: str, mode: str) -> None:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_OMP_THREADS_BIND="nobind", VLLM_NO_USAGE_STATS="1")
    os.environ.update(
        VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", TORCH_COMPILE_DISABLE=str(int(mode == "eager"))
    )
    from vllm import LLM, SamplingParams

    engine = LLM(
        model,
        dtype="float32",
        enforce_eager=mode == "eager",
        distributed_executor_backend="uni",
        kv_cache_memory_bytes=2**31,
        max_model_len=1024,
        enable_prefix_caching=True,
    )
    sampling = SamplingParams(max_tokens=int(new_tokens), ignore_eos=True, logprobs=0, detokenize=False)
    for line in sys.stdin:
        prompts = [{"prompt_token_ids": tokens} for tokens in json.loads(line)]
        start = time.perf_counter()
        outputs = engine.generate(prompts, sampling, use_tqdm=False)
        assert all(len(output.outputs[0].token_ids) == int(new_tokens) for output in outputs)
        print("seconds", time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
