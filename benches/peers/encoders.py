"""Embeds a collection with our models and with ONNX Runtime, in turns, and prints the speed and nDCG of each.

    python benches/peers/encoders.py PROGRAM CRANFIELD DENSE [COMPRESSED ...] --onnx Xenova/all-MiniLM-L6-v2

PROGRAM is a built `candle-sparse`, and the models are folders. It needs onnxruntime, onnx and transformers.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from command import ours
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from transformers import AutoTokenizer, PreTrainedTokenizerBase

MOST_TOKENS = 256


class Runtime:
    """One graph, with mean pooling, over texts that are sorted by their length."""

    def __init__(self, graph: Path, tokenizer: PreTrainedTokenizerBase, sample: list[str]) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = os.cpu_count()
        self.session, self.tokenizer = onnxruntime.InferenceSession(graph, options), tokenizer
        self.batch = max((1, 4, 16), key=lambda batch: self.speed(sample, batch))

    def embed(self, texts: list[str], batch: int) -> np.ndarray:
        tokens = self.tokenizer(texts, truncation=True, max_length=MOST_TOKENS).input_ids
        order = sorted(range(len(texts)), key=lambda at: len(tokens[at]))
        vectors: dict[int, np.ndarray] = {}
        for first in range(0, len(texts), batch):
            rows = order[first : first + batch]
            ids, mask = np.zeros((2, len(rows), len(tokens[rows[-1]])), np.int64)
            for row, at in enumerate(rows):
                ids[row, : len(tokens[at])], mask[row, : len(tokens[at])] = tokens[at], 1
            feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            states = self.session.run(None, {wanted.name: feed[wanted.name] for wanted in self.session.get_inputs()})[0]
            vectors.update(zip(rows, np.einsum("btw,bt->bw", states, mask.astype(np.float32)), strict=True))
        stacked = np.stack([vectors[at] for at in range(len(texts))])
        return stacked / np.linalg.norm(stacked, axis=1, keepdims=True)

    def speed(self, texts: list[str], batch: int) -> float:
        start = time.perf_counter()
        self.embed(texts, batch)
        return len(texts) / (time.perf_counter() - start)


def graphs(options: argparse.Namespace, folder: Path) -> dict[str, Path]:
    """Each precision as it is, and after the transformer optimiser."""
    plain = Path(options.onnx)
    paths = {name: folder / f"{index}.onnx" for index, name in enumerate(["f32, optimised", "int8", "int8, optimised"])}
    if plain.exists():
        quantize_dynamic(plain, paths["int8"])
    else:
        plain = Path(hf_hub_download(options.onnx, "onnx/model.onnx"))
        paths["int8"] = Path(hf_hub_download(options.onnx, "onnx/model_quantized.onnx"))
    optimize_model(str(plain), "bert").save_model_to_file(str(paths["f32, optimised"]))
    quantize_dynamic(paths["f32, optimised"], paths["int8, optimised"], extra_options={"DefaultTensorType": 1})
    return {"f32": plain, **paths}


def ndcg(runtime: Runtime, documents: list[str], queries: list[str], relevant: Path) -> float:
    is_relevant = np.zeros((len(queries), len(documents)), bool)
    is_relevant[tuple(np.loadtxt(relevant, int).T - 1)] = True
    found = np.argsort(-runtime.embed(queries, 1) @ runtime.embed(documents, runtime.batch).T)[:, :10]
    gains = 1 / np.log2(np.arange(2, 12))
    ideal = gains.cumsum()[is_relevant.sum(1).clip(1, 10) - 1]
    return float(100 * np.mean(np.take_along_axis(is_relevant, found, 1) @ gains / ideal))


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("program", type=Path)
    parser.add_argument("collection", type=Path, help="a folder with documents.txt, queries.txt and relevant.tsv")
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--onnx", required=True, help="an f32 graph, or a hub model that has its graphs in onnx/")
    parser.add_argument("--every", type=int, default=7, help="time every so-manieth document")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ndcg", default="", help="score only the rows that have this in their name")
    options = parser.parse_args()
    files = [options.collection / name for name in ("documents.txt", "queries.txt", "relevant.tsv")]
    documents, queries = (path.read_text().splitlines() for path in files[:2])
    sample, tokenizer = documents[:: options.every], AutoTokenizer.from_pretrained(options.models[0])
    (folder / "documents").write_text("\n".join(sample))
    limit, labelled = (
        ["--max-tokens", MOST_TOKENS],
        ["--documents", files[0], "--queries", files[1], "--relevant", files[2]],
    )

    def our_speed(model: Path, text: Path, *more: object) -> float:
        line = ["embed", model, "--text", text, "--output", folder / "out.npy", *limit, *more]
        return float(ours(options.program, *line)["texts_per_second"])

    def our_ndcg(model: Path) -> float:
        return float(ours(options.program, "eval", model, *labelled, *limit)["ndcg"])

    rows: dict[str, tuple[Callable[[], float], ...]] = {}
    for name, graph in graphs(options, folder).items():
        runtime = Runtime(graph, tokenizer, sample[:16])
        timings = partial(runtime.speed, sample, runtime.batch), partial(runtime.speed, queries, 1)
        rows[f"ONNX Runtime {name}"] = (*timings, partial(ndcg, runtime, documents, queries, files[2]))
    for model in options.models:
        timings = (
            partial(our_speed, model, folder / "documents"),
            partial(our_speed, model, files[1], "--lines-at-once", 1),
        )
        rows[f"Ours, {model.name}"] = (*timings, partial(our_ndcg, model))
    rounds = [{name: (row[0](), row[1]()) for name, row in rows.items()} for _ in range(options.rounds)]
    print("| | Documents a second | One query, ms | nDCG |\n|---|---|---|---|")
    for name, row in rows.items():
        many, single = (statistics.median(speeds[name][which] for speeds in rounds) for which in (0, 1))
        quality = f"{row[2]():.2f}" if options.ndcg in name else ""
        print(f"| {name} | {many:.1f} | {1000 / single:.2f} | {quality} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
