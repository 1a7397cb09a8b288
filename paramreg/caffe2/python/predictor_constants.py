"""The keys of a predictor file."""

from paramreg.formats.nets.predictor import KEYS

predictor_constants = KEYS
