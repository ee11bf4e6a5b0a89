"""Times a decoder's prompts, and its decoding after them, in transformers in bf16.

    python benches/peers/decoders_gpu.py [MODEL] [--text test.txt]

`candle-sparse bench MODEL --as-stored --prompt-tokens N` times ours on the same. Without MODEL it takes Llama-3-8B's
shape with random weights, as `cargo bench --bench speed --features cuda -- model --layers LAYERS` does.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from perplexity import perplexity
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel

SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
STEPS = 64


def seconds(call: Callable[[], object]) -> float:
    """The first two calls may compile."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def decoding(model: PreTrainedModel, tokens: torch.Tensor, cache: str) -> float:
    """With a static cache, transformers compiles its step and replays it as a graph."""

    def writing(count: int) -> float:
        options = {"min_new_tokens": count, "max_new_tokens": count, "cache_implementation": cache}
        return seconds(lambda: model.generate(tokens, do_sample=False, pad_token_id=0, **options))

    # The longer run comes first, since the shorter one can take over its cache.
    return STEPS / (writing(STEPS + 1) - writing(1))


def speeds(model: PreTrainedModel, prompt: int, caches: list[str]) -> list[float]:
    tokens = torch.arange(1, prompt + 1, device=model.device)[None]
    reading = prompt / seconds(lambda: model(tokens, logits_to_keep=1))
    return [reading, *(decoding(model, tokens, cache) for cache in caches)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path, nargs="?")
    parser.add_argument("--layers", type=int, default=32, help="of the random model")
    parser.add_argument("--prompts", nargs="+", type=int, default=[160, 2048, 8192])
    parser.add_argument("--caches", nargs="*", default=["dynamic", "static"], help="to decode with")
    parser.add_argument("--text", type=Path, help="also measure MODEL's perplexity on 32 windows of this")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    if options.model:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).cuda()
    else:
        config = LlamaConfig(
            vocab_size=128256, num_hidden_layers=options.layers, max_position_embeddings=16384, **SIZES
        )
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if options.model and options.text:
        print(f"Perplexity {perplexity(model, options.model, options.text, 32):.2f}")
    print(f"| Prompt of | Its tokens a second | {''.join(f'Decoding, {cache} cache | ' for cache in options.caches)}")
    for prompt in options.prompts:
        figures = speeds(model, prompt, options.caches)
        print(f"| {prompt} | {' | '.join(f'{figure:.0f}' for figure in figures)} |", flush=True)


if __name__ == "__main__":
    main()
