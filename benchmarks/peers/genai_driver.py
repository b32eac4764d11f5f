"""Times OpenVINO GenAI. It runs in an environment of its own, as its exporter needs an older transformers.

Arguments: a model's folder, the cache's type, threads, sequences, their depth, new tokens and repeats. For each
repeat it prints the tokens a second of the prompts, and of generation.
"""

import sys
import time

import numpy as np
import openvino as ov
import openvino_genai as genai

folder, cache, *sizes = sys.argv[1:]
threads, sequences, depth, new_tokens, repeats = map(int, sizes)
scheduling = genai.SchedulerConfig()
scheduling.cache_size = 2
scheduling.max_num_batched_tokens = 512
scheduling.enable_prefix_caching = False
# Without this, the first prompts would be generating while the last were still being read.
scheduling.dynamic_split_fuse = sequences == 1
if sequences > 1:
    scheduling.max_num_batched_tokens = sequences * depth
properties = {"INFERENCE_NUM_THREADS": threads, "KV_CACHE_PRECISION": cache}
pipeline = genai.ContinuousBatchingPipeline(folder, scheduling, "CPU", properties)
request_ids = iter(range(1 << 30))
generator = np.random.default_rng(0)


def rates(depth: int) -> tuple[float, float]:
    settings = genai.GenerationConfig(max_new_tokens=new_tokens + 1, ignore_eos=True)
    prompts = generator.integers(100, 40_000, (sequences, 1, depth))
    handles = [pipeline.add_request(next(request_ids), ov.Tensor(ids), settings) for ids in prompts]
    stamps = [time.perf_counter()]
    while pipeline.has_non_finished_requests():
        pipeline.step()
        stamps.append(time.perf_counter())
    assert all(len(handle.read_all()[0].generated_ids) == new_tokens + 1 for handle in handles)
    first_token = stamps[-new_tokens - 1]
    return sequences * depth / (first_token - stamps[0]), sequences * new_tokens / (stamps[-1] - first_token)


rates(16)  # warms up
for _ in range(repeats):
    print(*rates(depth))
