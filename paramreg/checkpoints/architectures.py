"""The ties of a transformers model, which only its `config.json` and its class know.

`architectures.json` has them for every class, as `make ties` found them by building it. An entry is
empty for a class without ties or a head, and otherwise has these keys:

    base       The prefix of the base model, which a file may leave out or add.
    flags      The keys of the config that change the ties, beside `tie_word_embeddings`, and their
               defaults. A setting is a word with a letter for that flag (`-` if it is absent) and
               one for each of these.
    spellings  The cases by their words: with the model's names, then with those that it saves.
    head       The head, if `tie_word_embeddings` has no effect. T5's config turns it on always.
    scales     Whether that flag is also the default of `scale_decoder_outputs`.
    computes   Whether the model reads that flag as it runs.
    parts      For a class that wraps any models: per prefix, the key of that model's config, and
               whether it has a head.

A case has `ties`, pairs of names with the one that is saved first, and `needs`, the names that are
tied in other cases or are the embedding or the head. `each` has the pairs that every layer adds,
and `fixed` the values of the config for which alone the numbered pairs are known. `hybrid` marks
Zamba, whose hybrid layers take turns at `num_mem_blocks` shared blocks.
"""

import copy
import functools
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paramreg.errors import warn

TIE, _SCALE = "tie_word_embeddings", "scale_decoder_outputs"
Config = dict[str, Any]
#: The modules that the flag usually ties, the likeliest first, for classes that are not known.
_HEADS = ("lm_head", "lm_head.decoder", "predictions.decoder", "vocab_projector", "embed_out")
_TABLES = ("shared", "decoder.embed_tokens", "embed_tokens", "word_embeddings", "wte", "embed_in")
#: The keys with which transformers, timm and diffusers tell the kind of a model.
_KINDS = ("model_type", "architecture", "_class_name")
_NUMBERED = re.compile(r"\.\d+\.")
_HYBRID = re.compile(r"(.*layers\.)(\d{1,3})\.((?:mamba_decoder|shared_transf).*)")
_MOST_LAYERS = 1000


@dataclass
class Architecture:
    """What a config means for the names of one file."""

    #: Empty if there is no config.
    name: str = ""
    #: The name that transformers saves, and another name of that tensor.
    pairs: list[tuple[str, str]] = field(default_factory=list)
    #: The tensors of their own that the file must hold.
    needs: list[str] = field(default_factory=list)
    #: The heads that are tied, unless the file has other values for them.
    may_differ: set[str] = field(default_factory=set)
    #: False for a class that is not in the table, unless its config says that it is tied.
    is_checked: bool = True
    #: The config with its ties switched off, unless that would change what the model computes.
    untied: Config | None = None
    #: The sizes that the config gives its vocabularies.
    vocabularies: set[int] = field(default_factory=set)

    def knows_any(self, names: Collection[str]) -> bool:
        """Whether one of the names is tied or needed."""
        return any(name in names for name in {*self.needs}.union(*self.pairs))


@functools.cache
def _table() -> Any:
    table = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    table["classes"] = {name: entry for names, entry in table["classes"] for name in names.split()}
    return table


def version() -> str:
    """The version of transformers that the ties were taken from."""
    return str(_table()["transformers"])


def beside(path: Path, names: Collection[str]) -> Architecture:
    """The architecture of the `config.json` beside a file that has `names`, if there is one."""
    if path.name.startswith("adapter_model.") and path.with_name("adapter_config.json").exists():
        return Architecture("a peft adapter")  # peft looks for every name, and knows no tie.
    path = path.with_name("config.json")
    if not (path.is_file() or path.is_symlink()):
        return Architecture()
    try:
        config = json.loads(path.read_bytes())
        if config.keys() & {"architectures", TIE, *_KINDS}:
            return of(config, names)
    except OSError as error:
        warn(f"Cannot read {path}, so the ties that it declares are not checked: {error.strerror}.")
    except (ValueError, AttributeError, RecursionError) as error:
        why = f" {error}." if isinstance(error, ValueError) else ""
        warn(f"{path} is not a JSON object, so the ties that it declares are not checked.{why}")
    return Architecture()


def of(config: Config, names: Collection[str]) -> Architecture:
    """The architecture of a config, as far as a file with `names` has its parts."""
    stated = config.get("architectures")
    named = str(stated[0]) if isinstance(stated, list) and stated else None
    kinds = (config.get(key) for key in _KINDS)
    found = Architecture(named or str(next(filter(None, kinds), "an unnamed model")))
    found.untied = copy.deepcopy(config)
    found.vocabularies = {n for key, n in config.items() if "vocab_size" in key and type(n) is int}
    if not _add(found, named or _class_for(config, True), config, found.untied, "", names):
        found.is_checked = config.get(TIE) is True
        head, table = _weight_of(names, _HEADS), _weight_of(names, _TABLES)
        if config.get(TIE) is True and head and table and not found.pairs:
            found.pairs, found.untied = [(table, head)], config | {TIE: False}
    if named is None:  # The class was a guess.
        found.needs = []
    return found


def _weight_of(names: Collection[str], modules: tuple[str, ...]) -> str | None:
    return next((n for m in modules for n in names if f".{n}".endswith(f".{m}.weight")), None)


def _class_for(config: Config, has_head: bool) -> str | None:
    """The class that transformers' `Auto` classes choose for a config."""
    _, base, *heads = _table()["types"].get(str(config.get("model_type")), [False, None])
    if config.get("is_decoder"):
        heads.reverse()
    return next(filter(None, [*heads, base] if has_head else [base]), None)


def _add(
    found: Architecture,
    cls: str | None,
    config: Config,
    untied: Any,
    prefix: str,
    names: Collection[str],
) -> bool:
    """Add the ties of a class, whose names start with `prefix`. Tell whether all are known."""
    entry = _table()["classes"].get(cls)
    if not entry:
        return entry is not None
    if "parts" in entry:
        known = [
            isinstance(part := config.get(key), dict)
            and _add(found, _class_for(part, head), part, untied[key], prefix + start, names)
            for start, (key, head) in entry["parts"].items()
        ]
        return all(known)

    word = "".join(_letter(config, key, on) for key, on in {TIE: None, **entry["flags"]}.items())
    cases = [c for cases in entry["spellings"] for key, c in cases.items() if word in key.split()]
    if not cases:  # The class does not build with these flags.
        return False
    readings = [
        (
            [(spell(name), spell(alias)) for name, alias in _pairs(case, config)],
            [spell(name) for name in case.get("needs", ())],
        )
        for case in reversed(cases)
        for spell in _spellings(prefix, entry["base"] + ".")
    ]
    pairs, needs = max(readings, key=lambda r: sum(n in names for n in {*r[1]}.union(*r[0])))
    is_present = any(name in names for name in {*needs}.union(*pairs))

    head = prefix + entry.get("head", "")
    if any(alias == head for _, alias in pairs):
        if config.get(TIE) is False:
            pairs, needs = [pair for pair in pairs if pair[1] != head], [*needs, head]
        elif config.get(_SCALE) is False:  # An untied model, which transformers 5 saved as tied.
            found.may_differ.add(head)
    found.pairs += [*pairs, *(_hybrid_pairs(config, names) if "hybrid" in cases[0] else ())]
    found.needs += needs if is_present else []

    if entry.get("scales"):
        untied.setdefault(_SCALE, config.get(TIE) is not False)
    for key in (TIE, *entry["flags"]):
        *path, flag = key.split(".")
        if flag.startswith("tie_") and isinstance(holder := _at(untied, path), dict):
            holder[flag] = False
    if entry.get("computes"):
        found.untied = None
    return _is_fixed(cases[0], config)


def _spellings(prefix: str, base: str) -> Iterator[Any]:
    yield lambda name: prefix + name
    yield lambda name: prefix + name.removeprefix(base)
    yield lambda name: prefix + base + name


def _at(config: Any, path: list[str]) -> Any:
    for key in path:
        config = config.get(key) if isinstance(config, dict) else None
    return config


def _letter(config: Config, key: str, default: bool | None) -> str:
    *path, flag = key.split(".")
    value = _at(config, [*path, flag])
    if value is None and path and flag == TIE:  # The inner model may be of any type.
        value = _table()["types"].get(str(_at(config, [*path, "model_type"])), [None])[0]
    value = default if value is None else value
    return "-" if value is None else "1" if value else "0"


def _is_fixed(case: Any, config: Config) -> bool:
    return all(_at(config, key.split(".")) in (n, None) for key, n in case.get("fixed", {}).items())


def _pairs(case: Any, config: Config) -> Iterator[list[str]]:
    is_fixed = _is_fixed(case, config)
    for pair in case.get("ties", ()):
        if is_fixed or not any(map(_NUMBERED.search, pair)):
            yield pair
    if is_fixed and (each := case.get("each")):
        count = _at(config, each["key"].split("."))
        last = min(count, _MOST_LAYERS) if isinstance(count, int) else each["to"]
        for layer in range(each["from"], last + 1):
            yield from ([_numbered(name, layer) for name in pair] for pair in each["ties"])


def _hybrid_pairs(config: Config, names: Collection[str]) -> Iterator[tuple[str, str]]:
    """A hybrid layer is one that has a `mamba_decoder`."""
    parts = [found.groups() for found in map(_HYBRID.fullmatch, names) if found]
    layers = sorted({int(layer) for _, layer, _ in parts})
    period = blocks if isinstance(blocks := config.get("num_mem_blocks"), int) and blocks > 0 else 1
    for start, layer, rest in (part for part in parts if part[2].startswith("shared_transf")):
        first, *others = layers[layers.index(int(layer)) % period :: period]
        yield from ((f"{start}{first}.{rest}", f"{start}{other}.{rest}") for other in others)


def _numbered(template: str, layer: int) -> str:
    return re.sub(r"{(.*?)}", lambda offset: str(layer + int(offset[1])), template)
