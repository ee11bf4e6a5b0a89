"""Times our decoders beside llama.cpp's, in turns, and prints the speed and perplexity of each.

    python benches/peers/decoders_cpu.py PROGRAM LLAMA DENSE COMPRESSED ... --text test.txt --plot decoders.png

PROGRAM is a built `candle-sparse`, and LLAMA a folder with `llama-bench` and `llama-quantize`, built for this
processor. The models are folders of Llama or Granite MoE. It needs gguf, PyTorch and transformers.
llama.cpp's perplexity is that of transformers on its weights, so it leaves out its rounding of activations.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf
import torch
from command import ours
from perplexity import perplexity
from transformers import AutoModelForCausalLM, PreTrainedModel


def gguf_tensors(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """The model's own weights, or views of them, under llama.cpp's names."""
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers), {}
    for name, value in model.named_parameters():
        if "block_sparse_moe" not in name:
            tensors[names.get_name(name, try_suffixes=(".weight",))] = value
            continue
        if "gate_up_proj" in name:
            parts = dict(zip(("gate_exps", "up_exps"), value.chunk(2, 1), strict=True))
        else:
            parts = {"gate_inp" if "router" in name else "down_exps": value}
        tensors.update({f"blk.{name.split('.')[2]}.ffn_{part}.weight": own for part, own in parts.items()})
    return tensors


class LlamaCpp:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder = options, folder
        self.model = AutoModelForCausalLM.from_pretrained(
            options.dense, dtype=torch.float32 if options.text else "auto"
        )
        config = self.model.config
        self.tensors = gguf_tensors(self.model)
        writer = gguf.GGUFWriter(folder / "whole", config.model_type)
        if config.model_type == "granitemoe":
            writer.add_expert_count(config.num_local_experts)
            writer.add_expert_used_count(config.num_experts_per_tok)
            writer.add_embedding_scale(float(config.embedding_multiplier))
            writer.add_attention_scale(config.attention_multiplier)
            writer.add_residual_scale(config.residual_multiplier)
            writer.add_logit_scale(config.logits_scaling)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_vocab_size(config.vocab_size)
        writer.add_tokenizer_model("none")
        for name, value in self.tensors.items():
            is_matrix = value.dim() > 1 and "ffn_gate_inp" not in name
            writer.add_tensor(name, (value.half() if is_matrix else value.float()).contiguous().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        for kind in options.types:
            self.run("llama-quantize", folder / "whole", folder / kind, kind)

    def run(self, program: str, *arguments: object) -> bytes:
        return subprocess.run(
            [self.options.llama / program, *map(str, arguments)], check=True, capture_output=True
        ).stdout

    def speeds(self, kind: str, prompts: list[int]) -> list[float]:
        """Decoding, and then each prompt: the better of its two attentions."""
        sizes = ["-p", ",".join(map(str, prompts or [0])), "-n", 32, "-r", 1]
        line = [*sizes, "-fa", self.options.attentions, "-t", os.cpu_count(), "-o", "json"]
        rows = json.loads(self.run("llama-bench", "-m", self.folder / kind, *line))
        return [max(row["avg_ts"] for row in rows if row["n_prompt"] == prompt) for prompt in (0, *prompts)]

    def perplexity(self, kind: str) -> float:
        for tensor in gguf.GGUFReader(self.folder / kind).tensors:
            self.tensors[tensor.name].copy_(torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)))
        return perplexity(self.model, self.options.dense, self.options.text, self.options.windows)


def plot(rows: dict[str, list[float]], prompt: int, path: Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for column, (axis, title) in enumerate(zip(axes, ["Decoding", f"A prompt of {prompt}"], strict=True)):
        for name, figures in rows.items():
            point = figures[column], figures[-1]
            axis.scatter(*point, color="tab:blue" if name.startswith("Ours") else "tab:gray")
            axis.annotate(name, point, xytext=(0, 5), textcoords="offset points", ha="center", fontsize=8)
        axis.margins(0.2, 0.12)
        axis.set(title=title, xlabel="tokens a second", xlim=(0, None))
    axes[0].set_ylabel("perplexity (lower is better)")
    figure.savefig(path, dpi=100)


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("program", "llama", "dense"):
        parser.add_argument(name, type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--types", nargs="+", default=["Q8_0", "Q4_0"])
    parser.add_argument("--prompts", nargs="+", type=int, default=[256, 2048])
    parser.add_argument("--attentions", default="off,on", help="llama-bench's settings of flash attention to try")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompt-rounds", type=int, default=3, help="how many of the rounds time the prompts too")
    parser.add_argument("--windows", type=int, default=32, help="of the perplexity")
    parser.add_argument("--text", type=Path, help="also measure the perplexity on this")
    parser.add_argument("--plot", type=Path, help="draw speed against perplexity")
    options = parser.parse_args()
    torch.set_grad_enabled(False)

    def our_speeds(model: Path, prompts: list[int]) -> list[float]:
        # llama-bench decodes from an empty cache.
        sizes = [part for prompt in (1, *prompts) for part in ("--prompt-tokens", prompt)]
        first, *rest = ours(options.program, "bench", model, "--as-stored", *sizes)["models"]
        return [first["decode_tokens_per_second"], *(row["prefill_tokens_per_second"] for row in rest)]

    def our_perplexity(model: Path) -> float:
        line = ["eval", model, "--text", options.text, "--windows", options.windows]
        return float(ours(options.program, *line)["perplexity"])

    peer = LlamaCpp(options, folder)
    cases: dict[str, tuple[Callable[[list[int]], list[float]], Callable[[], float]]] = {}
    for kind in options.types:
        cases[f"llama.cpp {kind}"] = partial(peer.speeds, kind), partial(peer.perplexity, kind)
    for model in options.models:
        cases[f"Ours, {model.name}"] = partial(our_speeds, model), partial(our_perplexity, model)
    samples: dict[str, list[list[float]]] = {name: [[] for _ in (0, *options.prompts)] for name in cases}
    for turn in range(options.rounds):
        for name, (speeds, _) in cases.items():
            prompts = options.prompts if turn < options.prompt_rounds else []
            for column, speed in zip(samples[name], speeds(prompts), strict=False):
                column.append(speed)
    rows = {name: [*map(statistics.median, columns)] for name, columns in samples.items()}
    print(f"| | Decoding | {' | '.join(f'Prompt of {prompt}' for prompt in options.prompts)} | Perplexity |")
    for name, figures in rows.items():
        figures.extend([cases[name][1]()] if options.text else [])
        print(f"| {name} | {' | '.join(f'{figure:.2f}' for figure in figures)} |", flush=True)
    if options.plot and options.text:
        plot(rows, options.prompts[0], options.plot)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
