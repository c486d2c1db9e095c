"""vLLM's platform for CPUs, with its compiled attention in torch. Its Triton kernels run in the interpreter."""

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm import _cpu_ops as ops


def cpu_attn_get_scheduler_metadata(**unused):
    return torch.empty(0)


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *unused, **more):
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots // cache.shape[2], :, slots % cache.shape[2]] = new[: len(slots)]


def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, scale, **_
):
    for row, (length, start, end) in enumerate(zip(seq_lens, query_start_loc, query_start_loc[1:], strict=False)):
        blocks = block_table[row, : -(-length // key_cache.shape[2])]
        k, v = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].float() for cache in (key_cache, value_cache))
        seen = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        q = query[start:end].transpose(0, 1).float()
        output[start:end] = scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True).transpose(0, 1)


vars(ops).update({name: each for name, each in globals().items() if name.startswith("cpu_")})
torch.ops._C.init_cpu_memory_env = torch.ops._C.silu_and_mul = lambda *unused: None
