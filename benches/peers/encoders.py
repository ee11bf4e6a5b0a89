"""Embeds a collection with our models, OpenVINO and ONNX Runtime, in turns, and prints each one's speed and nDCG.

    python benches/peers/encoders.py PROGRAM CRANFIELD DENSE [COMPRESSED ...] --onnx Xenova/all-MiniLM-L6-v2

PROGRAM is a built `candle-sparse`, and the models are folders. It needs openvino, nncf, onnxruntime,
onnx and transformers.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from command import ours
from engines import MOST_TOKENS, Engine, onnx_ways, openvino_ways
from transformers import AutoTokenizer


def ndcg(engine: Engine, documents: list[str], queries: list[str], relevant: Path) -> float:
    is_relevant = np.zeros((len(queries), len(documents)), bool)
    is_relevant[tuple(np.loadtxt(relevant, int).T - 1)] = True
    found = np.argsort(-engine.embed(queries, *engine.single) @ engine.embed(documents, *engine.many).T)[:, :10]
    gains = 1 / np.log2(np.arange(2, 12))
    ideal = gains.cumsum()[is_relevant.sum(1).clip(1, 10) - 1]
    return float(100 * np.mean(np.take_along_axis(is_relevant, found, 1) @ gains / ideal))


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("program", type=Path)
    parser.add_argument("collection", type=Path, help="a folder with documents.txt, queries.txt and relevant.tsv")
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--onnx", required=True, help="an f32 graph, or a hub model that has its graphs in onnx/")
    parser.add_argument("--only-openvino", action="store_true", help="leave ONNX Runtime out")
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
    calibration = tokenizer(documents[::22], truncation=True, max_length=MOST_TOKENS).input_ids
    others = [] if options.only_openvino else onnx_ways(options.onnx, folder)
    for name, ways in [*openvino_ways(options.onnx, calibration), *others]:
        engine = Engine(ways, tokenizer, sample[:32])
        timings = partial(engine.speed, sample, *engine.many), partial(engine.speed, queries, *engine.single)
        rows[name] = (*timings, partial(ndcg, engine, documents, queries, files[2]))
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
