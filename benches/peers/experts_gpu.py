"""Times PyTorch's `grouped_mm` in bf16 on the layers of `cargo bench --bench speed -- experts`, in microseconds.

The tokens are sorted by expert beforehand, which is not timed. Ours sorts them in each call.
"""

from collections.abc import Callable

import torch
from triton.testing import do_bench_cudagraph

# The experts, the choices of a token, the hidden size and each expert's neurons.
LAYERS = {
    "Granite 1B": (32, 8, 1024, 512),
    "Qwen3-30B-A3B": (128, 8, 2048, 768),
    "Mixtral-8x7B": (8, 2, 4096, 14336),
}
BATCHES = (1, 16, 256, 4096)
ROUTES = 16


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def routed_call(readers: torch.Tensor, down: torch.Tensor, tokens: int, choices: int) -> Callable[[], torch.Tensor]:
    count, hidden, _ = down.shape
    x, (logits, chosen) = normal(tokens, hidden), torch.randn(tokens, count, device="cuda").topk(choices)
    experts, pairs = chosen.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(count, device="cuda"), right=True).int()
    sources, places, weights = pairs // choices, pairs.argsort(), logits.softmax(1).bfloat16().unsqueeze(2)

    def call() -> torch.Tensor:
        gates, ups = torch._grouped_mm(x[sources], readers.mT, ends).chunk(2, 1)
        outputs = torch._grouped_mm(torch.nn.functional.silu(gates) * ups, down.mT, ends)
        return (outputs[places].view(tokens, choices, hidden) * weights).sum(1)

    return call


def microseconds(calls: list[Callable[[], torch.Tensor]]) -> float:
    return 1e3 * float(do_bench_cudagraph(lambda: [call() for call in calls], rep=50)) / len(calls)


if __name__ == "__main__":
    print(f"| Tokens | {' | '.join(map(str, BATCHES))} |")
    for name, (count, choices, hidden, width) in LAYERS.items():
        readers, down = normal(count, 2 * width, hidden) / hidden**0.5, normal(count, hidden, width) / width**0.5
        times = [microseconds([routed_call(readers, down, batch, choices) for _ in range(ROUTES)]) for batch in BATCHES]
        print(f"| {name} | {' | '.join(f'{time:.1f}' for time in times)} |", flush=True)
