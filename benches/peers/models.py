"""Times one input through whole models, in turns: stock Candle, the same code after `adopt`, and OpenVINO.

    tests/stock/build-speed PROGRAM FOLDER && python benches/peers/models.py FOLDER

Weights and calibration are random. It needs openvino, nncf and transformers. With --cudnn it times PyTorch's
convolutions on a GPU instead, on the layers of `cargo bench --bench speed convolutions`.
"""

import argparse
import json
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

MODELS = ["vit", "resnet", "convnext", "whisper"]
# The inputs, the outputs, the kernel's side, the stride and the input's side.
LAYERS = [
    (64, 64, 3, 1, 56), (64, 256, 1, 1, 56), (256, 64, 1, 1, 56), (128, 128, 3, 2, 56), (256, 512, 1, 2, 56),
    (128, 128, 3, 1, 28), (128, 512, 1, 1, 28), (512, 128, 1, 1, 28),
    (256, 256, 3, 1, 14), (256, 1024, 1, 1, 14), (1024, 256, 1, 1, 14),
    (512, 512, 3, 1, 7), (512, 2048, 1, 1, 7), (2048, 512, 1, 1, 7),
]  # fmt: skip


def milliseconds(run: Callable[[], object]) -> float:
    """The median of at least five runs and a second."""
    run()
    times: list[float] = []
    while len(times) < 5 or sum(times) < 1:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def openvino_runs(name: str, folder: Path) -> dict[str, Callable[[], object]]:
    import nncf
    import openvino
    import transformers as hf

    x = torch.randn((1, 80, 3000) if name == "whisper" else (1, 3, 224, 224))
    paths = {values: folder / f"{name}-{values}.xml" for values in ("f32", "int8")}
    if not paths["int8"].exists():
        sound = {"d_model": 512, "encoder_layers": 6, "encoder_attention_heads": 8, "encoder_ffn_dim": 2048}
        make: dict[str, Callable[[], torch.nn.Module]] = {
            "vit": lambda: hf.ViTModel(hf.ViTConfig(), add_pooling_layer=False),
            "resnet": lambda: hf.ResNetModel(hf.ResNetConfig()),
            "convnext": lambda: hf.ConvNextModel(
                hf.ConvNextConfig(hidden_sizes=[80, 160, 320, 640], depths=[2, 2, 8, 2])
            ),
            "whisper": lambda: hf.WhisperModel(hf.WhisperConfig(**sound, decoder_attention_heads=8)).encoder,
        }
        dense = openvino.convert_model(torch.export.export(make[name]().eval(), (x,)), input=x.shape)
        openvino.save_model(dense, paths["f32"], compress_to_fp16=False)
        kind = nncf.ModelType.TRANSFORMER if name in ("vit", "whisper") else None
        openvino.save_model(
            nncf.quantize(dense, nncf.Dataset([x.numpy()]), model_type=kind, subset_size=1), paths["int8"]
        )
    hints = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    compiled = {values: openvino.Core().compile_model(path, "CPU", hints) for values, path in paths.items()}
    return {f"OpenVINO {values}": partial(model, x.numpy()) for values, model in compiled.items()}


def print_models(folder: Path, rounds: int) -> None:
    for name in MODELS:
        times: dict[str, list[float]] = defaultdict(list)
        peers = openvino_runs(name, folder)
        for _ in range(rounds):
            for build in ["stock", "adopted", "sdpa"][: 3 if name == "whisper" else 2]:
                lines = subprocess.run([folder / build, name], check=True, stdout=subprocess.PIPE).stdout.splitlines()
                for row in map(json.loads, lines):
                    times[f"{build} {row['recipe']}"].append(row["ms"])
            for peer, run in peers.items():
                times[peer].append(milliseconds(run))
        for way, own in times.items():
            gain = statistics.median(times["stock exact"]) / statistics.median(own)
            print(
                f"{name:9} {way:28} {statistics.median(own):7.1f} ms  {gain:5.2f}x  ({min(own):.1f} to {max(own):.1f})"
            )


def print_cudnn() -> None:
    torch.backends.cudnn.benchmark = True
    for layer in LAYERS:
        inputs, outputs, size, stride, side = layer
        cells = []
        for layout in (torch.contiguous_format, torch.channels_last):
            shapes = (32, inputs, side, side), (outputs, inputs, size, size)
            x, weight = (torch.randn(own, device="cuda").to(torch.bfloat16, memory_format=layout) for own in shapes)
            convolve, graph = partial(torch.conv2d, x, weight, None, stride, size // 2), torch.cuda.CUDAGraph()
            convolve()
            with torch.cuda.graph(graph):
                for _ in range(100):
                    convolve()
            cells.append(f"{10 * milliseconds(partial(replay, graph)):.0f}")
        print(f"{layer}: microseconds for planar images and with their channels last: {', '.join(cells)}")


def replay(graph: torch.cuda.CUDAGraph) -> None:
    graph.replay()
    torch.cuda.synchronize()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", help="what build-speed wrote; OpenVINO's models are kept there")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cudnn", action="store_true")
    options = parser.parse_args()
    with torch.no_grad():
        print_cudnn() if options.cudnn else print_models(options.folder, options.rounds)
