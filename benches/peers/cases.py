"""What other libraries take for each case that the benchmark records."""

import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path

import algebra
import timing
import torch
from torch import Tensor

warnings.filterwarnings("ignore", message="Sparse |bsr_dense_addmm")

Seconds = dict[str, float]
# Past this batch cuSPARSE is so slow that timing it would take most of the run.
MOST_CSR_TOKENS = 512


def round_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = x.abs().amax(1, keepdim=True).float() / torch.finfo(torch.float8_e4m3fn).max
    return (x / scales).to(torch.float8_e4m3fn), scales


class Peers:
    def __init__(self, device: str, folder: Path, openblas: Path | None) -> None:
        self.device, self.folder, self.openblas = device, folder, openblas
        self.on_gpu = device == "cuda"
        if not self.on_gpu and not torch.backends.mkl.is_available():
            sys.exit("this PyTorch has no MKL: expected conda-forge's pytorch-cpu")
        self.dtype = torch.bfloat16 if self.on_gpu else torch.float32
        self.timed = timing.on_gpu if self.on_gpu else timing.on_cpu
        self.csr_library = "cuSPARSE" if self.on_gpu else "MKL CSR"
        self.dense_times: dict[tuple[int, int, int], Seconds] = {}
        # The batches of one weight come in a row.
        self.pruned = lru_cache(1)(self.prune)

    def time(self, case: str) -> Seconds:
        match case.split():
            case ["top-k", *sizes]:
                return self.top_k(*map(int, sizes))
            case ["graph", kind, columns]:
                return self.graph(kind, int(columns))
            case ["algebra", kind, name]:
                return algebra.measure(self.folder, kind, name, self.device)
            case [kind, pattern, *sizes]:
                outputs, inputs, batch = map(int, sizes)
                sparse = self.sparse(pattern, outputs, inputs, batch) if kind == "layer" else {}
                return self.dense(outputs, inputs, batch) | sparse
        raise ValueError(f"the case {case!r} is unknown")

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def rotating(self, weight: Tensor, size: float, batch: int, product: Callable[[Tensor], Tensor]) -> float:
        calls = [partial(product, weight.clone()) for _ in range(timing.copies_for(size))]
        # As for ours: at the power limit, a GPU needs this long to settle.
        return timing.on_gpu(calls, 0.2) if self.on_gpu and batch >= 256 else self.timed(calls)

    def dense(self, outputs: int, inputs: int, batch: int) -> Seconds:
        key = outputs, inputs, batch
        if key not in self.dense_times:
            weight, x = self.normal(outputs, inputs), self.normal(batch, inputs)
            seconds = self.rotating(weight, weight.nbytes, batch, lambda w: x @ w.T)
            times = {"cuBLAS" if self.on_gpu else "MKL": seconds}
            if self.openblas:
                times["OpenBLAS"] = float(subprocess.check_output([self.openblas, timing.__file__, *map(str, key)]))
            self.dense_times[key] = times
        return self.dense_times[key]

    def prune(self, pattern: str, outputs: int, inputs: int) -> Tensor:
        if pattern == "2:4":
            scores = torch.rand(outputs * inputs // 4, 4, device=self.device)
            keep = (scores > scores.median(1, keepdim=True).values).view(outputs, inputs)
        else:
            _, sides, sparsity = pattern.split(":") if ":" in pattern else ("", "1x1", pattern)
            height, width = map(int, sides.split("x"))
            keep = torch.rand(outputs // height, inputs // width, device=self.device) > float(sparsity)
            keep = keep.repeat_interleave(height, 0).repeat_interleave(width, 1)
        return self.normal(outputs, inputs) * keep

    def sparse(self, pattern: str, outputs: int, inputs: int, batch: int) -> Seconds:
        if "+" in pattern:
            return {"cuBLASLt FP8": self.fp8(outputs, inputs, batch)} if self.on_gpu and "fp8" in pattern else {}
        weight, x = self.pruned(pattern, outputs, inputs), self.normal(inputs, batch)
        if self.on_gpu and pattern == "2:4":
            return {"cuSPARSELt": self.two_four(weight, batch)}
        if self.on_gpu and pattern.startswith("block"):
            return {"PyTorch BSR": self.blocks(weight, x, int(pattern.split(":")[1].split("x")[0]))}
        if batch > MOST_CSR_TOKENS:
            return {}
        rows = weight.to_sparse_csr()
        narrow = torch.sparse_csr_tensor(rows.crow_indices().int(), rows.col_indices().int(), rows.values(), rows.shape)
        operand, size = x.squeeze(1), narrow.values().nbytes + narrow.col_indices().nbytes
        return {self.csr_library: self.rotating(narrow, size, batch, lambda w: w @ operand)}

    def two_four(self, weight: Tensor, batch: int) -> float:
        """The faster of its default and what its own search finds. It takes no fewer than 8 tokens."""
        packed, x = torch._cslt_compress(weight), self.normal(max(batch, 8), weight.shape[1]).T
        algorithm, split, mode, _ = torch._C._cusparselt.mm_search(packed, x, None, None, None, False)
        choices = [{}, {"alg_id": algorithm, "split_k": split, "split_k_mode": mode}]
        products = [partial(torch._cslt_sparse_mm, dense_B=x, **choice) for choice in choices]
        return min(self.rotating(packed, packed.nbytes, batch, product) for product in products)

    def fp8(self, outputs: int, inputs: int, batch: int) -> float:
        """Dense, with its fast sums. One compiled kernel rounds x with a scale for each token, as ours does."""
        weight, x = self.normal(outputs, inputs).to(torch.float8_e4m3fn), self.normal(batch, inputs)
        one, by_output = torch.ones(1, device=self.device), torch.ones(1, outputs, device=self.device)
        rounded = torch.compile(round_to_fp8, dynamic=False)

        def product(by_token: bool, weight: Tensor) -> Tensor:
            levels, scales = rounded(x)
            both = (scales, by_output) if by_token else (one, one)
            return torch._scaled_mm(levels, weight.T, *both, out_dtype=self.dtype, use_fast_accum=True)

        torch.compiler.reset()
        # Its kernel for a single scale may be the faster one, so the peer may leave the scales out.
        return min(self.rotating(weight, weight.nbytes, batch, partial(product, way)) for way in (False, True))

    def blocks(self, weight: Tensor, x: Tensor, side: int) -> float:
        """PyTorch's Triton kernel, which takes no fewer than 16 tokens."""
        from torch.sparse._triton_ops import bsr_dense_mm

        blocks, wide = weight.to_sparse_bsr((side, side)), self.normal(x.shape[0], max(x.shape[1], 16))
        return self.rotating(blocks, blocks.values().nbytes, x.shape[1], lambda w: bsr_dense_mm(w, wide))

    def top_k(self, tokens: int, width: int, k: int) -> Seconds:
        def select(x: Tensor) -> Tensor:
            return x.gather(1, x.abs().topk(k, 1, sorted=False).indices)

        return {"torch.topk": self.timed([partial(select, self.normal(tokens, width)) for _ in range(8)])}

    def graph(self, kind: str, columns: int) -> Seconds:
        matrix = algebra.read_graph(self.folder, kind, self.device)
        x = torch.randn(matrix.shape[0], columns, device=self.device).squeeze(1)
        return {self.csr_library: self.timed([lambda: matrix @ x])}
