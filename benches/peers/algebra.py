"""Other libraries on the cases of the benchmark's table `algebra`. Each gets the better of its ways."""

import ctypes
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import timing
import torch
from torch import Tensor

WIDTH, HEADS = 64, 8
Way = tuple[str, Callable[[], object]]


def read_graph(folder: Path, name: str, device: str) -> Tensor:
    def array(part: str, dtype: torch.dtype) -> Tensor:
        return torch.frombuffer(bytearray((folder / f"{name}.{part}").read_bytes()), dtype=dtype).to(device)

    starts = array("starts", torch.int32)
    size = (len(starts) - 1,) * 2
    return torch.sparse_csr_tensor(starts, array("columns", torch.int32), array("values", torch.float32), size)


def measure(folder: Path, kind: str, case: str, device: str) -> dict[str, float]:
    name = {"sampled": "products", "gradients": "products"}.get(case, case.split("-")[0])
    ways = {"sampled": sampled, "gradients": gradients, "square": square}.get(case, attention)
    figures = {}
    for library, call in ways(read_graph(folder, f"{kind}-{name}", device)):
        try:
            figures[library] = (peak_bytes if case.endswith("bytes") else seconds)(call, device)
        except RuntimeError as error:
            print(f"{library} cannot run {kind} {case}: {str(error).splitlines()[0]}")
    return figures


def seconds(call: Callable[[], object], device: str) -> float:
    finish = [torch.cuda.synchronize] if device == "cuda" else []
    return timing.median(partial(timing.run_all, [call, *finish]), 0.3)


def peak_bytes(call: Callable[[], object], device: str) -> float:
    def resident_peak() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    peak = torch.cuda.max_memory_allocated if device == "cuda" else resident_peak
    before = peak()
    call()
    return float(peak() - before)


def features(graph: Tensor, *shape: int) -> Tensor:
    return 0.5 * torch.randn(graph.shape[0], *shape, device=graph.device)


def backward(y: Tensor, *inputs: Tensor) -> object:
    return torch.autograd.grad(y, inputs, torch.ones_like(y))


def sampled(graph: Tensor) -> Iterator[Way]:
    a, b = features(graph, WIDTH), features(graph, WIDTH)
    yield "sampled_addmm", lambda: torch.sparse.sampled_addmm(graph, a, b.T, beta=0)


def gradients(graph: Tensor) -> Iterator[Way]:
    graph, x = graph.requires_grad_(), features(graph, WIDTH).requires_grad_()
    yield "sparse.mm", lambda: backward(torch.sparse.mm(graph, x), graph, x)
    if graph.is_cpu:
        yield "sparse.mm with reduce", lambda: backward(torch.sparse.mm(graph, x, "sum"), graph, x)


def attention(graph: Tensor) -> Iterator[Way]:
    rows, columns = graph.to_sparse_coo().indices()
    q, k, v = (features(graph, HEADS, WIDTH // HEADS).requires_grad_() for _ in range(3))

    def attend() -> Tensor:
        """It is spared the softmax's subtraction of each row's highest score."""
        powers = (q.index_select(0, rows) * k.index_select(0, columns)).sum(-1).exp()
        sums = powers.new_zeros(len(q), HEADS).index_add(0, rows, powers)
        terms = (powers / sums.index_select(0, rows))[..., None] * v.index_select(0, columns)
        return torch.zeros_like(v).index_add(0, rows, terms)

    yield "gather and index_add", lambda: backward(attend(), q, k, v)


def square(graph: Tensor) -> Iterator[Way]:
    if graph.is_cuda:
        yield "cuSPARSE", lambda: graph @ graph
        return
    from scipy.sparse import csr_array

    matrix = csr_array((graph.values().numpy(), graph.col_indices().numpy(), graph.crow_indices().numpy()), graph.shape)
    yield "SciPy", lambda: matrix @ matrix
