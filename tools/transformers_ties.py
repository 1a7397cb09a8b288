"""Write the table of the ties in transformers' model classes. `make ties` runs it.

Every class is built on the `meta` device, once for each setting of the flags that bear on its
ties. Names that hold one tensor are a tie. `paramreg/checkpoints/architectures.py` reads the
table, and describes its entries.
"""

import argparse
import contextlib
import copy
import importlib
import inspect
import itertools
import json
import os
import re
import sys
import warnings
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # Some default configs would fetch a backbone's.

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightRenaming,
    apply_renamings,
    revert_weight_conversion,
)
from transformers.models.auto import modeling_auto

TIE = "tie_word_embeddings"
FLAG = re.compile(r"(^|_)(tie|tied|share|shared)(_|$)|^(legacy|with_box_refine|two_stage)$")
DEPTH = re.compile(r"^(num_hidden_layers|num_layers|n_layers?|depth|(num_)?(en|de)coder_layers)$")
COUNT = re.compile(r"layer|depth|block|codes|codebook|stage|heads$|additional_vocab")
NUMBER = re.compile(r"(?<=\.)(\d+)(?=\.|$)")
#: For default configs that leave out what their model needs.
FILLERS = {
    **dict.fromkeys(["vocab_size", "head_dim", "moe_intermediate_size", "prediction_length"], 64),
    **dict.fromkeys(["n_routed_experts", "num_experts", "num_experts_per_tok", "top_k_experts"], 2),
    **dict.fromkeys(["num_key_value_heads", "n_shared_experts", "pad_token_id"], 1),
}
#: Classes that wrap any model: per prefix, the key of its config and whether it has a head.
PAIR = {"encoder.": ["encoder", False], "decoder.": ["decoder", True]}
BLIP = {"language_model.": ["text_config", True]}
PARTS = {
    **{f"{kind}EncoderDecoderModel": PAIR for kind in ("", "Vision", "Speech")},
    "Blip2Model": BLIP,
    **{f"{kind}ForConditionalGeneration": BLIP for kind in ("Blip2", "InstructBlip")},
    "InstructBlipVideoForConditionalGeneration": BLIP,
}


def model_classes():
    """Every public class that a config's `architectures` can name."""
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        try:
            module = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
        except ImportError:
            continue
        for name in getattr(module, "__all__", ()):
            found = getattr(module, name, None)
            is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
            if is_model and not re.search("Pre[Tt]rainedModel", name):
                yield found


def settings(config, path=()):
    """Each key of a config and of those within it, as a path, with its value."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from settings(value, (*path, key))
        elif isinstance(key, str):
            yield (*path, key), value


def changed(config, changes):
    """A copy of a config with other values. None removes a key."""
    config = copy.deepcopy(config)
    for path, value in changes.items():
        holder = config
        for key in path[:-1]:
            holder = holder[key]
        holder[path[-1]] = value
        if value is None:
            del holder[path[-1]]
    return config


def build(cls, config):
    """The model of a `config.json`, without memory for its tensors."""
    with torch.device("meta"):
        return cls(cls.config_class.from_dict(copy.deepcopy(config)))


def candidate_configs(cls):
    """The default config with few layers, which builds fast; then whole; then completed."""
    with contextlib.suppress(Exception):
        config = cls.config_class().to_dict()
        numbers = {path: value for path, value in settings(config) if type(value) is int}
        deep = {path: n for path, n in numbers.items() if DEPTH.match(path[-1]) and n > 2}
        short = dict.fromkeys(deep, 2)
        for path, value in settings(config):
            depths = [depth for other, depth in deep.items() if other[:-1] == path[:-1]]
            if isinstance(value, list) and len(value) in depths:
                short[path] = value[:2]
        if not any("Zamba" in base.__name__ for base in cls.__mro__):  # It ties its later layers.
            yield changed(config, short), config
        yield config, config
        absent = (path for path, value in settings(config) if value is None and path[-1] in FILLERS)
        config = changed(config, {path: FILLERS[path[-1]] for path in absent})
        yield changed(config, short), config
    with contextlib.suppress(Exception):
        backbone = transformers.ResNetConfig(out_indices=[2, 3, 4])
        config = cls.config_class(backbone_config=backbone).to_dict()
        yield config, config


def groups_of(model):
    """The names of each tensor, the one that transformers saves first."""
    groups = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        groups.setdefault(id(tensor), []).append(name)
    aliases = getattr(model, "all_tied_weights_keys", {})
    return [sorted(group, key=aliases.__contains__) for group in groups.values()]


def pairs_of(model):
    return {(group[0], alias) for group in groups_of(model) for alias in group[1:]}


def ends_of(model):
    """The names of the embedding table and of the head, if the model has both."""
    with contextlib.suppress(Exception):
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        names = {id(module): name for name, module in model.named_modules()}
        return [f"{names[id(end)]}.weight" for end in ends]
    return []


def saved_spelling(model):
    """The function from a model's names to those that `save_pretrained` writes."""
    steps = get_model_conversion_mapping(model, add_legacy=False)
    back = [
        step.reverse_transform()
        for step in reversed(steps)
        if isinstance(step, WeightRenaming) and not isinstance(step, PrefixChange)
    ]
    return lambda name: apply_renamings(name, back)


def split_on_saving(model, names):
    """Those of the names that `save_pretrained` writes as several tensors."""
    tensors = model.state_dict()
    held = names & tensors.keys()
    return {
        name for name in held if len(revert_weight_conversion(model, {name: tensors[name]})) > 1
    }


class Variants:
    """The models of one class under changes to its config. One that does not build is None."""

    def __init__(self, cls, config):
        self.cls, self.config, self.built = cls, config, {}

    def model(self, changes):
        config = changed(self.config, changes)
        try:
            key = self.cls.config_class.from_dict(copy.deepcopy(config)).to_json_string(False)
            if key not in self.built:
                self.built[key] = build(self.cls, config)
        except Exception:
            return None
        return self.built[key]

    def pairs(self, changes):
        model = self.model(changes)
        return None if model is None else pairs_of(model)

    def flags(self):
        """The paths of the flags that change the ties. The outermost `TIE` comes first."""
        found = {p: v for p, v in settings(self.config) if FLAG.search(p[-1]) and type(v) is bool}
        found = {(TIE,): self.config.get(TIE), **found}
        ties = [path for path in found if "tie" in path[-1]]
        starts = [{**found, **dict.fromkeys(ties, value)} for value in (True, False)]
        starts.append(dict.fromkeys(found, True))

        def matters(path):
            flips = ((self.pairs(s), self.pairs({**s, path: not s[path]})) for s in starts)
            return any(a != b and None not in (a, b) for a, b in flips)

        return [path for path in found if path == (TIE,) or matters(path)]


def is_numbered(pair):
    return any(NUMBER.search(name) for name in pair)


def shifted(template, count):
    return tuple(re.sub(r"{(.*?)}", lambda m: str(count + int(m[1])), name) for name in template)


def growth(variants, changes, path, count):
    """The pairs that one more layer adds, with `{offset}` for the numbers that follow the count."""
    sizes = [variants.pairs({**changes, path: count + more}) for more in (0, 1, 8, 9)]
    if None in sizes or not sizes[0] <= sizes[1] <= sizes[2] <= sizes[3]:
        return None

    def templates(name):
        parts = NUMBER.split(name)
        choices = [[p, f"{{{int(p) - count - 1}}}"] if i % 2 else [p] for i, p in enumerate(parts)]
        return map("".join, itertools.product(*choices))

    added = sizes[3] - sizes[2]
    found = {
        template
        for pair in sizes[1] - sizes[0]
        for template in itertools.product(*map(templates, pair))
        if shifted(template, count + 9) in added
    }
    return sorted(found) if {shifted(t, count + 9) for t in found} == added else None


def counts_of(variants, changes):
    """The numbers in a config on which its numbered ties depend."""
    base = variants.pairs(changes)
    for path, value in settings(variants.config):
        is_count = type(value) is int and COUNT.search(path[-1]) and "attention" not in path[-1]
        if is_count and variants.pairs({**changes, path: value + 1}) not in (base, None):
            yield path, value


def case_of(variants, changes, counts, needed, spell):
    """The ties under one setting of the flags."""
    model = variants.model(changes)
    pairs, case = pairs_of(model), {}
    if hybrid := {pair for pair in pairs if ".shared_transf" in pair[0]}:
        pairs, case = pairs - hybrid, {"hybrid": True}
    for path, count in counts.items() if any(map(is_numbered, pairs)) else ():
        templates = growth(variants, changes, path, count)
        if templates is None:
            case.setdefault("fixed", {})[".".join(path)] = count
        elif templates and "each" not in case:
            first = count + 1
            while first > 0 and {shifted(t, first - 1) for t in templates} <= pairs:
                first -= 1
            pairs -= {shifted(t, n) for t in templates for n in range(first, count + 1)}
            spelled = [[spell_template(name, spell) for name in pair] for pair in templates]
            case["each"] = {"key": ".".join(path), "from": first, "to": count, "ties": spelled}
    optional = "|".join(model._keys_to_ignore_on_load_missing or ["^$"])
    lone = needed & set(model.state_dict()) - {name for pair in pairs_of(model) for name in pair}
    case["ties"] = sorted([spell(name) for name in pair] for pair in pairs)
    case["needs"] = sorted(spell(name) for name in lone if not re.search(optional, name))
    return {key: value for key, value in case.items() if value}


def spell_template(name, spell):
    """Renamings match digits, so each offset passes through them as a number."""
    spelled = spell(re.sub(r"{(.*?)}", lambda m: str(7000 + int(m[1])), name))
    return re.sub(r"\b[67]\d{3}\b", lambda m: f"{{{int(m[0]) - 7000}}}", spelled)


def joined(cases):
    """Equal cases under one key, with spaces between their words."""
    words = {}
    for word, case in cases.items():
        words.setdefault(json.dumps(case), []).append(word)
    return {" ".join(same): json.loads(text) for text, same in words.items()}


def declared_entry(cls):
    """For a class that does not build here: the ties that it declares, if they are plain names."""
    pairs = sorted([name, alias] for alias, name in (cls._tied_weights_keys or {}).items())
    names = sorted({name for pair in pairs for name in pair})
    if not names or not all(re.fullmatch(r"[\w.]+\.(weight|bias)", name) for name in names):
        return None
    # An inner config may turn the ties on, so nothing is known to be needed.
    cases = {"1": {"ties": pairs}, "0": {}}
    cases["-"] = cases["1" if getattr(cls.config_class, TIE, None) is True else "0"]
    return {"base": cls.base_model_prefix, "flags": {}, "spellings": [joined(cases)]}


def entry_of(cls):
    """What the table holds for a class, or None if nothing is known."""
    if cls.__name__ in PARTS:
        return {"parts": PARTS[cls.__name__]}
    for config, whole in candidate_configs(cls):
        variants = Variants(cls, config)
        if (model := variants.model({})) is not None:
            if any(map(is_numbered, variants.pairs({(TIE,): True}) or ())):
                variants = Variants(cls, whole)
            break
    else:
        return declared_entry(cls)
    ends = ends_of(model)
    declared = any(getattr(module, "_tied_weights_keys", None) for module in model.modules())
    if not (declared or ends or pairs_of(model) or cls._tied_weights_keys):
        return {}

    flags = variants.flags()
    values = [{"1": True, "0": False, "-": None}, *[{"1": True, "0": False}] * (len(flags) - 1)]
    cases = {}
    for word in itertools.product(*values):
        changes = {path: value[letter] for path, value, letter in zip(flags, values, word)}
        if variants.model(changes) is not None:
            cases["".join(word)] = changes
    fullest = max(cases.values(), key=lambda changes: len(variants.pairs(changes)))
    pairs = set().union(*map(variants.pairs, cases.values()))
    is_counted = any(is_numbered(pair) and ".shared_transf" not in pair[0] for pair in pairs)
    counts = dict(counts_of(variants, fullest)) if is_counted else {}
    needed = {*ends, *(name for pair in pairs if not is_numbered(pair) for name in pair)}
    needed -= split_on_saving(model, needed)
    spellings = [
        {word: case_of(variants, changes, counts, needed, spell) for word, changes in cases.items()}
        for spell in (str, saved_spelling(model))
    ]
    defaults = dict(settings(variants.config))
    entry = {
        "base": cls.base_model_prefix,
        "flags": {".".join(path): defaults[path] for path in flags[1:]},
        "spellings": list(map(joined, spellings[: 1 if spellings[0] == spellings[1] else 2])),
    }
    if ends and len(entry["spellings"][0]) == 1:
        entry["head"] = ends[1]
    if "scale_decoder_outputs" in variants.config:
        entry["scales"] = True
    owners = {type(m) for m in model.modules() if isinstance(m, transformers.PreTrainedModel)}
    if any(TIE in inspect.getsource(inspect.unwrap(owner.forward)) for owner in owners):
        entry["computes"] = True
    return entry if any(spellings[0].values()) else {}


def model_types():
    """Per `model_type`: its default of `TIE`, its base class, and its class with a head."""
    kinds = ("SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM")
    heads = [getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES") for kind in kinds]
    found = {}
    for name, config in transformers.CONFIG_MAPPING.items():
        classes = [names.get(name) for names in (modeling_auto.MODEL_MAPPING_NAMES, *heads)]
        default = getattr(config, TIE, None) is True
        found[name] = [default, *(c if isinstance(c, str) else None for c in classes)]
    return found


def write(path, entries):
    """Classes with equal entries share a line."""
    shared = {}
    for name, entry in sorted(entries.items()):
        shared.setdefault(json.dumps(entry, separators=(",", ":")), []).append(name)
    lines = [f'["{" ".join(names)}",{text}]' for text, names in shared.items()]
    types = json.dumps(model_types(), separators=(",", ":"), sort_keys=True)
    head = f'{{"transformers":"{transformers.__version__}",\n"types":{types},\n"classes":[\n'
    path.write_text(head + ",\n".join(lines) + "\n]}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--only", default="", help="renew only the classes that match this pattern")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    old = json.loads(arguments.table.read_text())["classes"] if arguments.only else []
    entries = {name: entry for names, entry in old for name in names.split()}
    classes = [cls for cls in model_classes() if re.search(arguments.only, cls.__name__)]
    for cls in transformers.logging.tqdm(classes, mininterval=5):
        try:
            entry = entry_of(cls)
        except Exception as error:
            entry = None
            print(f"{cls.__name__}: {error!r}", file=sys.stderr)
        if entry is None:
            print(f"Left out, as it does not build: {cls.__name__}", file=sys.stderr)
        else:
            entries[cls.__name__] = entry
    write(arguments.table, entries)


if __name__ == "__main__":
    main()
