"""The peak memory of a GRPO update with a reference, in tensors of logits, and how its time grows with the tokens."""

import statistics
import time
from functools import partial

import torch
import transformers
from tensordict import TensorDict

import rlloss
from rlloss import language
from tests.benchmarks.harness import peak_memory, race, speedup

LENGTH, VOCABULARY, WIDTH = 512, 50_000, 64


def completions(rows, device):
    """All tokens but the first are the policy's, which is the dearest case."""
    ids = torch.randint(VOCABULARY, (rows, LENGTH))
    masks = {"attention_mask": ids >= 0, "completion_mask": (torch.arange(LENGTH) > 0).expand_as(ids)}
    return TensorDict(input_ids=ids, advantage=torch.randn(rows), **masks, batch_size=[rows]).to(device)


def run(device):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, **sizes)).to(device)
    policy = language.TokenPolicy(model)
    loss = language.GRPOLoss(policy, policy.reference(), beta=0.04)
    update = rlloss.Update(loss, torch.optim.Adam(loss.trained_parameters(), 1e-6, fused=True), max_grad_norm=1.0)

    # The first update, so that the gradients and Adam's moments count too.
    peak, logits = peak_memory(partial(update, completions(16, device)), device), 16 * LENGTH * VOCABULARY * 4
    print(f"16 x {LENGTH} tokens, {VOCABULARY} words: {peak / 2**20:.0f} MiB, {peak / logits:.3f} of the logits")
    print(f"  target 1/3 {'met' if peak < logits / 3 else 'MISSED'}", flush=True)

    steps = {rows: partial(update, completions(rows, device)) for rows in (2, 20)}
    times = race(steps, device, rounds=3, warmup=0, clock=time.process_time if device == "cpu" else time.perf_counter)
    growth, low, high = speedup(times, 2, 20)
    print(", ".join(f"{rows} x {LENGTH} tokens: {statistics.median(x):.2f} s" for rows, x in times.items()))
    print(f"  {growth:.2f} times [{low:.2f}, {high:.2f}], target 10 {'met' if growth <= 10 else 'MISSED'}")
