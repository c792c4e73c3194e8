"""ViT names what a picture shows: python classify_with_vit.py PICTURE"""

import sys

import numpy as np
from PIL import Image

import transformer_jax as tj

model, variables, _ = tj.load("google/vit-base-patch16-224")
picture = Image.open(sys.argv[1]).convert("RGB").resize((model.image_size,) * 2, Image.Resampling.BILINEAR)
pixels = np.asarray(picture, np.float32) / 127.5 - 1  # This model's normalization.
print(model.labels[model.apply(variables, pixels[None])[0].argmax()])
