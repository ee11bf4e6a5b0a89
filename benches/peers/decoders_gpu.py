"""Times prompts in transformers, on Llama-3-8B's shape with random weights in bf16.

    python benches/peers/decoders_gpu.py [LAYERS]

`cargo bench --bench speed --features cuda -- model --layers LAYERS` times ours on the same.
"""

import statistics
import sys
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}


def main(layers: int) -> None:
    config = LlamaConfig(vocab_size=128256, num_hidden_layers=layers, max_position_embeddings=16384, **SIZES)
    with torch.device("cuda"), torch.inference_mode():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        for prompt in (160, 2048, 8192):
            tokens, seconds = torch.arange(prompt)[None], []
            for _ in range(5):
                start = time.perf_counter()
                model(tokens, logits_to_keep=1)
                torch.cuda.synchronize()
                seconds.append(time.perf_counter() - start)
            print(f"transformers, a prompt of {prompt}: {prompt / statistics.median(seconds[1:]):.0f} tokens/s")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 32)
