"""Other engines' encoders: a graph, with mean pooling, over texts that are sorted by their length."""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import nncf
import numpy as np
import onnxruntime
import openvino
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from transformers import PreTrainedTokenizerBase

MOST_TOKENS = 256

Feed = dict[str, np.ndarray]
# From each batch's inputs to its pooled vectors.
Run = Callable[[list[Feed]], list[np.ndarray]]


def padded(texts: list[list[int]]) -> Feed:
    ids, mask = np.zeros((2, len(texts), max(map(len, texts))), np.int64)
    for row, tokens in enumerate(texts):
        ids[row, : len(tokens)], mask[row, : len(tokens)] = tokens, 1
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}


def pooled(states: np.ndarray, feed: Feed) -> np.ndarray:
    return (feed["attention_mask"][:, None].astype(np.float32) @ states)[:, 0]


class Engine:
    """Documents take the fastest of its ways and of three batch sizes, and queries its first way."""

    def __init__(self, ways: list[Run], tokenizer: PreTrainedTokenizerBase, sample: list[str]) -> None:
        self.tokenizer, self.single = tokenizer, (ways[0], 1)
        choices = [(way, batch) for way in ways for batch in (1, 4, 16)]
        self.many = max(choices, key=lambda choice: max(self.speed(sample, *choice) for _ in range(2)))

    def embed(self, texts: list[str], run: Run, batch: int) -> np.ndarray:
        tokens = self.tokenizer(texts, truncation=True, max_length=MOST_TOKENS).input_ids
        order = np.argsort([len(own) for own in tokens])
        feeds = [padded([tokens[at] for at in order[first : first + batch]]) for first in range(0, len(texts), batch)]
        vectors = np.concatenate(run(feeds))[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def speed(self, texts: list[str], run: Run, batch: int) -> float:
        start = time.perf_counter()
        self.embed(texts, run, batch)
        return len(texts) / (time.perf_counter() - start)


def plain_graph(source: str) -> Path:
    return Path(source if Path(source).exists() else hf_hub_download(source, "onnx/model.onnx"))


def onnx_ways(source: str, folder: Path) -> Iterator[tuple[str, list[Run]]]:
    """Each precision as it is, and after the transformer optimiser."""
    plain = plain_graph(source)
    paths = {name: folder / f"{index}.onnx" for index, name in enumerate(["f32, optimised", "int8", "int8, optimised"])}
    if Path(source).exists():
        quantize_dynamic(plain, paths["int8"])
    else:
        paths["int8"] = Path(hf_hub_download(source, "onnx/model_quantized.onnx"))
    optimize_model(str(plain), "bert").save_model_to_file(str(paths["f32, optimised"]))
    quantize_dynamic(paths["f32, optimised"], paths["int8, optimised"], extra_options={"DefaultTensorType": 1})

    def way(graph: Path) -> Run:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = os.cpu_count()
        session = onnxruntime.InferenceSession(graph, options)
        names = [wanted.name for wanted in session.get_inputs()]
        return lambda feeds: [pooled(session.run(None, {key: feed[key] for key in names})[0], feed) for feed in feeds]

    for name, graph in {"f32": plain, **paths}.items():
        yield f"ONNX Runtime {name}", [way(graph)]


def openvino_ways(source: str, calibration: list[list[int]]) -> Iterator[tuple[str, list[Run]]]:
    """int8 weights and inputs, which NNCF fits. The ways are one stream, and one for each core."""
    core = openvino.Core()
    dense = core.read_model(plain_graph(source))
    names = [wanted.any_name for wanted in dense.inputs]
    samples = nncf.Dataset([{key: padded([tokens])[key] for key in names} for tokens in calibration])
    model = nncf.quantize(dense, samples, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(calibration))

    def way(hint: str) -> Run:
        queue = openvino.AsyncInferQueue(core.compile_model(model, "CPU", {"PERFORMANCE_HINT": hint}))

        def run(feeds: list[Feed]) -> list[np.ndarray]:
            vectors: dict[int, np.ndarray] = {}
            queue.set_callback(lambda done, at: vectors.update({at: pooled(done.get_output_tensor(0).data, feeds[at])}))
            for at, feed in enumerate(feeds):
                queue.start_async({key: feed[key] for key in names}, at)
            queue.wait_all()
            return [vectors[at] for at in range(len(feeds))]

        return run

    yield "OpenVINO int8", [way("LATENCY"), way("THROUGHPUT")]
