"""The data and the training loop that the examples share."""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from rich.progress import track

import paramreg as pr

Batch = Mapping[str, np.ndarray]
Digits = tuple[np.ndarray, np.ndarray]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def command_line(description: str | None, steps: int) -> argparse.ArgumentParser:
    """A parser that knows `--steps`."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=positive, default=steps, help=f"steps to train ({steps})")
    return parser


def digits() -> tuple[Digits, Digits]:
    """scikit-learn's 8x8 digits as `(images, labels)`: 1,437 to train on and 360 held out."""
    from sklearn.datasets import load_digits

    data = load_digits()
    images = data.images[:, None].astype(np.float32) / 16
    labels = data.target.astype(np.int32)
    held_out = np.arange(len(images)) % 5 == 0
    return (images[~held_out], labels[~held_out]), (images[held_out], labels[held_out])


def read_text(path: Path | None) -> str:
    """A text file, or without one the language reference behind Python's `help()`."""
    try:
        return path.read_text("utf-8", "replace") if path else "\n".join(topics.values())
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}.") from None


def train(
    ws: pr.Workspace, net: pr.Net, loss: str, next_batch: Callable[[], Batch], steps: int
) -> None:
    """Run a training net on `steps` batches, and print how the loss fell."""
    losses = [ws.run(net, next_batch(), fetch=[loss])[loss] for _ in track(range(steps), net.name)]
    print(f"Loss: {np.mean(losses[:10]):.3f} at first, {np.mean(losses[-10:]):.3f} at last")
