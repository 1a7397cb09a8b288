"""The keys of a predictor file."""

from paramreg.formats.predictor import KEYS

predictor_constants = KEYS
