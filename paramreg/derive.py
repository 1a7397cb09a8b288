"""Ties that transform. A view stands where a rule or `tie` takes a target.

>>> from paramreg import ModelHelper, ParameterSharing
>>> model = ModelHelper("autoencoder")
>>> with ParameterSharing({"decoder_w": Transposed("encoder_w")}):
...     encoder = model.create_param("encoder_w", (2, 8))
...     decoder = model.create_param("decoder_w", (8, 2))
>>> model.reparameterize("encoder_w", LoRA(rank=1))
>>> list(model.registry)
['encoder_w', 'encoder_w_lora_a', 'encoder_w_lora_b']
"""

from paramreg.registry.derived import LoRA, Rows, Transposed, WeightNorm

__all__ = ["LoRA", "Rows", "Transposed", "WeightNorm"]
