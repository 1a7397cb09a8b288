"""Running the modules of `to_module`, on the GPU if there is one."""

import numpy as np
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.allow_tf32 = False


def tensors(feeds, device=DEVICE):
    return [torch.from_numpy(np.array(value)).to(device) for value in feeds.values()]


def listed(result):
    return result if isinstance(result, tuple) else (result,)


def run(module, model, feeds, outputs):
    """As `ws.run`: the arrays of `outputs`, by name."""
    results = module(*tensors({name: feeds[name] for name in model.inputs if name in feeds}))
    return {n: y.detach().cpu().numpy() for n, y in zip(outputs, listed(results), strict=True)}
