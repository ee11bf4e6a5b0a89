"""Writes the inputs of `real vit` or `real whisper`, as the model's own processor prepares them.

python inputs.py MODEL OUTPUT FILE...

The files are images, or WAV files of 16 kHz, 16 bits and one channel. It needs transformers and pillow.
"""

import sys
import wave

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from transformers import AutoProcessor, WhisperForConditionalGeneration

folder, output, *files = sys.argv[1:]
processor, tensors = AutoProcessor.from_pretrained(folder), {}
if files[0].lower().endswith(".wav"):
    model = WhisperForConditionalGeneration.from_pretrained(folder)
    for index, file in enumerate(files):
        with wave.open(file) as clip:
            samples = np.frombuffer(clip.readframes(clip.getnframes()), np.int16) / 32768
        sound = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
        written = model.generate(sound, language="en", task="transcribe", return_dict_in_generate=True).sequences
        tensors |= {f"sound.{index}": sound.contiguous(), f"tokens.{index}": written[:, :-1].contiguous()}
else:
    images = [processor(Image.open(file).convert("RGB"), return_tensors="pt").pixel_values for file in files]
    tensors["images"] = torch.cat(images)
save_file(tensors, output)
