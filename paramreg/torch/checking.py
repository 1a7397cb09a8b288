"""Finding what cannot be stopped: a tie that was broken past its guards, and a stale optimizer."""

from collections import Counter
from collections.abc import Iterator, Mapping

from torch import nn, optim

from paramreg.checkpoints.findings import Finding
from paramreg.checkpoints.ties import grouped
from paramreg.errors import expect, listing
from paramreg.torch import libraries
from paramreg.torch.holding import Tie
from paramreg.torch.sharing import Entry, entries


def check(module: nn.Module, optimizer: optim.Optimizer | None = None) -> list[Finding]:
    """What is wrong with a module's ties, and with an optimizer of it.

    A `broken-tie` is one that `share` or a transformers class declared, and whose names now hold
    two tensors. A `stale-optimizer` holds a parameter twice, or one that the module has replaced.
    """
    expect(module, nn.Module, "check takes a torch module")
    expect(optimizer, optim.Optimizer | None, "optimizer is one of torch.optim")
    found = entries(module)
    return [*_broken_ties(module, found), *(_stale(found, optimizer) if optimizer else ())]


def _broken_ties(module: nn.Module, found: Mapping[str, Entry]) -> Iterator[Finding]:
    declared: dict[Tie, list[str]] = {}
    for name, entry in found.items():
        if entry.place and not entry.place.view:
            declared.setdefault(entry.place.tie, []).append(name)
    present = {id(entry.place) for entry in found.values()}
    for tie, names in declared.items():  # A side may have been replaced without our noticing.
        lost = (name for place in tie.places if id(place) not in present for name in place.requests)
        names += [name for name in lost if name in found and found[name].place is None]
    pairs = [(name, alias) for alias, name in libraries.ties_of_class(module, certain=True).items()]
    for names in grouped([*((own[0], n) for own in declared.values() for n in own), *pairs]):
        # An offloaded module holds its tensors only while it runs.
        held = [n for n in names if n in found and not hasattr(found[n].module, "_hf_hook")]
        tensors = {id(found[name].tensor): name for name in reversed(held)}
        if len(tensors) > 1:
            apart = sorted(tensors.values(), key=held.index)
            message = (
                f"{listing(apart)} should be one tensor, but each has its own, so training takes "
                "them apart. Assign the right one to either name, and call share again."
            )
            yield Finding(
                "broken-tie", apart, message, sum(found[n].tensor.nbytes for n in apart[1:])
            )


def _stale(found: Mapping[str, Entry], optimizer: optim.Optimizer) -> Iterator[Finding]:
    held = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    counts = Counter(map(id, held))
    names: dict[int, list[str]] = {}
    for name, entry in found.items():
        if not (entry.is_buffer or (entry.place and entry.place.view)):
            names.setdefault(id(entry.tensor), []).append(name)
    for key, count in counts.items():
        if count > 1 and key in names:
            message = (
                f"The optimizer holds {listing(names[key])} {count} times, and steps it as often. "
                "Make its groups with paramreg.torch.params."
            )
            yield Finding("stale-optimizer", names[key], message)
    # A tensor of some other module is no fault, so one counts only beside a name that has none.
    strangers = [tensor for tensor in held if id(tensor) not in names]
    for key, own in names.items() if strangers else ():
        tensor, place = found[own[0]].tensor, found[own[0]].place
        former = place.tie.former if place else ()
        is_lost = key not in counts and tensor.requires_grad
        if any(id(x) in former or (is_lost and x.shape == tensor.shape) for x in strangers):
            message = (
                f"The optimizer steps an outdated copy of {listing(own)}, which the module no "
                "longer uses. Make the optimizer again."
            )
            yield Finding("stale-optimizer", own, message)
