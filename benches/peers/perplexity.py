"""A decoder's perplexity in transformers, by the method of `candle-sparse eval`."""

from pathlib import Path

import torch
from transformers import AutoTokenizer, PreTrainedModel

WINDOW = 512


def perplexity(model: PreTrainedModel, tokenizer: Path, text: Path, count: int) -> float:
    """On the first `count` windows of the text."""
    start = text.read_text()[: 12 * count * WINDOW]
    tokens = AutoTokenizer.from_pretrained(tokenizer)(start, add_special_tokens=False, verbose=False).input_ids
    windows = torch.tensor(tokens[: count * WINDOW], device=model.device).view(-1, 1, WINDOW)
    return float(torch.stack([model(window, labels=window).loss for window in windows]).mean().exp())
