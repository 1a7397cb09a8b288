"""A shared module beside accelerate, safetensors, peft, transformers, DDP and FSDP."""

import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")
accelerate, peft, transformers = map(pytest.importorskip, ("accelerate", "peft", "transformers"))

import safetensors.torch  # noqa: E402

import paramreg as pr  # noqa: E402
import paramreg.torch as prt  # noqa: E402
from tests.support.peers import ROOT  # noqa: E402
from tests.support.tied import IDS, Tied, is_tied, shared  # noqa: E402


@pytest.fixture
def saved(tmp_path):
    safetensors.torch.save_model(shared(1), tmp_path / "model.safetensors")
    return str(tmp_path / "model.safetensors")


def test_safetensors_saves_and_loads_a_model(saved):
    assert safetensors.torch.load_model(module := shared(), saved) == (set(), [])
    assert torch.equal(module(IDS), Tied(seed=1)(IDS)) and is_tied(module)


@pytest.mark.parametrize("offloaded", [(), ("embed",), ("head",), ("embed", "head")])
def test_accelerate_loads_and_offloads(offloaded, tmp_path):
    torch.save(Tied(seed=1).state_dict(), tmp_path / "model.bin")
    with accelerate.init_empty_weights():
        module = Tied()
    prt.share(module, {"head.weight": "embed.weight"})
    devices = {name: "disk" if name in offloaded else "cpu" for name in ("embed", "mix", "head")}
    accelerate.load_checkpoint_and_dispatch(
        module, str(tmp_path / "model.bin"), devices, offload_folder=tmp_path
    )
    for _ in range(2):
        assert torch.equal(module(IDS), Tied(seed=1)(IDS))
    assert prt.check(module) == [] and (offloaded or is_tied(module))


def test_accelerate_sets_a_tensor_and_takes_its_hooks_back():
    module = accelerate.cpu_offload(shared(), torch.device("cpu"))
    assert torch.equal(module(IDS), Tied()(IDS))
    accelerate.hooks.remove_hook_from_submodules(module)
    assert is_tied(module) and torch.equal(module(IDS), Tied()(IDS))
    accelerate.utils.set_module_tensor_to_device(module, "head.weight", "cpu", torch.ones(5, 3))
    assert is_tied(module) and module.embed.weight.eq(1).all()


def small(kind):
    torch.manual_seed(0)
    model, sizes = {
        "gpt2": (transformers.GPT2LMHeadModel, {"n_embd": 8, "n_layer": 2, "n_head": 2}),
        "llama": (
            transformers.LlamaForCausalLM,
            {
                "hidden_size": 8,
                "intermediate_size": 8,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "tie_word_embeddings": True,
            },
        ),
        "albert": (
            transformers.AlbertForMaskedLM,
            {
                "embedding_size": 4,
                "hidden_size": 8,
                "num_attention_heads": 2,
                "intermediate_size": 8,
            },
        ),
        "t5": (
            transformers.T5ForConditionalGeneration,
            {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "decoder_start_token_id": 0},
        ),
    }[kind]
    return model(model.config_class(vocab_size=20, bos_token_id=1, eos_token_id=2, **sizes)).eval()


def logits(model):
    return model(input_ids=IDS, labels=IDS).logits


@pytest.mark.parametrize("kind", ["gpt2", "albert", "t5"])
def test_transformers_works_as_without_us(kind, tmp_path):
    results = []
    for is_shared in (False, True):
        model = small(kind)
        if is_shared:
            assert any(parameter.aliases for parameter in prt.share(model).values())
        model.resize_token_embeddings(24)
        options = {"max_steps": 2, "report_to": [], "use_cpu": True, "disable_tqdm": True}
        arguments = transformers.TrainingArguments(tmp_path, learning_rate=0.1, **options)
        data = [{"input_ids": ids, "labels": ids} for ids in IDS]
        transformers.Trainer(model, arguments, train_dataset=data).train()
        model.eval().save_pretrained(tmp_path / "saved")
        again = type(model).from_pretrained(tmp_path / "saved")
        assert torch.equal(logits(again), logits(model)) and prt.check(model) == []
        assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
        tokens = model.generate(IDS, max_new_tokens=3) if model.can_generate() else IDS
        results.append([logits(model).tolist(), tokens.tolist()])
    assert results[0] == results[1]


@pytest.mark.parametrize("kind", ["gpt2", "albert", "t5"])
def test_new_embeddings_and_resize_reach_the_head(kind, tmp_path):
    prt.share(model := small(kind))
    width = model.get_input_embeddings().embedding_dim
    model.set_input_embeddings(new := torch.nn.Embedding(20, width))
    assert model.get_output_embeddings().weight is new.weight and prt.check(model) == []
    prt.resize(model, "predictions.decoder" if kind == "albert" else "lm_head", 22)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(type(model).from_pretrained(tmp_path)), logits(model))


def test_a_tie_that_the_class_does_not_know_stops_the_save(tmp_path):
    prt.share(model := small("gpt2"), {"transformer.h.*": "transformer.h.0"})
    with pytest.raises(pr.SharingError, match="expand_aliases=True"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    model.config.save_pretrained(tmp_path)
    pr.save_checkpoint(tmp_path / "model.safetensors", model, expand_aliases=True)
    assert torch.equal(logits(type(model).from_pretrained(tmp_path)), logits(model))


def test_a_config_that_is_untied_after_share_loses_no_head(tmp_path):
    prt.share(model := small("gpt2"))
    model.config.tie_word_embeddings = False
    with pytest.warns(pr.errors.ParamregWarning, match="'lm_head.weight' is still tied"):
        model.save_pretrained(tmp_path)
    assert torch.equal(logits(type(model).from_pretrained(tmp_path)), logits(model))


def test_resize_reaches_the_bias_of_barts_logits(tmp_path):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    both = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    config = transformers.BartConfig(vocab_size=20, d_model=8, **both)
    model = transformers.BartForConditionalGeneration(config).eval()
    model.final_logits_bias.normal_()
    before = logits(model)
    prt.resize(model, "lm_head", 24)
    model.save_pretrained(tmp_path)
    assert torch.allclose(
        logits(type(model).from_pretrained(tmp_path))[..., :20], before, atol=1e-6
    )


def test_albert_loads_on_meta_and_names_its_lost_buffers(tmp_path):
    (source := small("albert")).save_pretrained(tmp_path)
    with torch.device("meta"):
        model = type(source)(source.config)
    with pytest.warns(pr.errors.ParamregWarning, match="position_ids"):
        pr.load_checkpoint(tmp_path, model)
    with accelerate.init_empty_weights():
        model = type(source)(source.config).eval()
    prt.share(model)
    pr.load_checkpoint(tmp_path, model)
    assert torch.equal(logits(model), logits(source))
    assert model.predictions.bias is model.predictions.decoder.bias


def adapted(kind="gpt2", **options):
    prt.share(model := small(kind))
    options = {"target_modules": ["c_attn"], "init_lora_weights": False, **options}
    return peft.get_peft_model(model, peft.LoraConfig(r=2, **options))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_peft_is_refused_only_where_it_would_break_the_tie():
    for modules in (["lm_head"], ["wte"], ["wte", "lm_head"]):
        with pytest.raises(pr.SharingError, match="wte.weight.*ensure_weight_tying"):
            adapted(modules_to_save=modules)
    with pytest.warns(pr.errors.ParamregWarning, match="does not recognize"):
        model = adapted(modules_to_save=["wte"], ensure_weight_tying=True)
    model.get_input_embeddings().weight.data += 1
    assert torch.allclose(logits(model), logits(model.merge_and_unload()), atol=1e-5)
    for options in ({}, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}):
        model = adapted("llama", target_modules=["q_proj"], **options)
        for tensor in (x for x in model.parameters() if x.requires_grad):
            tensor.data += 0.1
        before, merged = logits(model), model.merge_and_unload()
        assert torch.allclose(logits(merged), before, atol=1e-5) and prt.check(merged) == []
        assert merged.lm_head.weight is merged.model.embed_tokens.weight

    model = adapted(target_modules=["lm_head"])
    before = logits(model)
    with pytest.raises(
        pr.SharingError, match="'lm_head.weight' would also change 'transformer.wte"
    ):
        model.merge_and_unload()
    prt.untie(model.base_model.model, "lm_head")
    assert torch.allclose(logits(model.merge_and_unload()), before, atol=1e-5)


def test_a_merge_is_guarded_also_if_peft_came_first():
    config = peft.LoraConfig(target_modules=["head"])
    prt.share(model := peft.get_peft_model(Tied(), config))
    with pytest.raises(pr.SharingError, match="would also change"):
        model.merge_and_unload()


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_transformers_does_not_undo_an_untie(kind, tmp_path):
    model = small(kind)
    prt.untie(model, "lm_head")
    model.get_output_embeddings().weight.data += 1
    model.resize_token_embeddings(22)
    model.save_pretrained(tmp_path)
    for one in (model, type(model).from_pretrained(tmp_path)):
        head, table = one.get_output_embeddings().weight, one.get_input_embeddings().weight
        assert torch.allclose(head[:20], table[:20] + 1)
    assert prt.check(model) == []


def test_views_are_saved_by_safetensors_and_refuse_offloading(tmp_path):
    def build():
        module = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Linear(2, 3))
        prt.share(module, {"1.weight": pr.derive.Transposed("0.weight")})
        return module

    safetensors.torch.save_model(source := build(), path := tmp_path / "a.safetensors")
    safetensors.torch.load_model(module := build(), path)
    assert pr.visit.diff(module, source) == {}
    with pytest.raises(pr.SharingError, match="while it is offloaded"):
        accelerate.cpu_offload(module, torch.device("cpu"))


def on_two_ranks(folder):
    from torch.distributed.fsdp import fully_shard

    rank = int(sys.argv[1])
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))

    def sharded(module):
        fully_shard(module.mix, mesh=mesh)
        return fully_shard(module, mesh=mesh)

    results = []
    for module in (Tied(), torch.nn.parallel.DistributedDataParallel(shared()), sharded(shared())):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.5)
        for _ in range(2):
            optimizer.zero_grad()
            module(IDS if type(module) is Tied else IDS[[rank]]).square().mean().backward()
            optimizer.step()
        results.append(module(IDS).detach())
        assert prt.check(module) == []
    assert all(torch.allclose(result, results[0], atol=1e-5) for result in results)
    torch.distributed.destroy_process_group()


def test_ddp_and_fsdp_reach_the_weights_of_one_process(tmp_path):
    program = f"import tests.torch.test_libraries as t; t.on_two_ranks({str(tmp_path)!r})"
    ranks = [subprocess.Popen([sys.executable, "-c", program, rank], cwd=ROOT) for rank in "01"]
    assert [rank.wait(300) for rank in ranks] == [0, 0]
