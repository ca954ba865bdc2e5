"""Checkpoints, adapters and overrides in the forms in which others publish and write them."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from benchmarks.model_types import LARGEST_GAP, gaps_to_stock, stock_model
from tests import plain
from tests.models.families import save_family
from tests.rollout.engines import CPU, rollout_on, tokens_of
from tests.runs import ACTOR, MODEL, ROLLOUT, relative_gap
from tests.tiny import save_model
from verl_lite import ModelError, load_config
from verl_lite.batch import Batch, Context, Ragged
from verl_lite.cli.main import main
from verl_lite.config.plan import PassPlan
from verl_lite.config.roles import ModelConfig, OptimConfig
from verl_lite.engine.engine import Engine, EngineSpec
from verl_lite.engine.heads import ClassifierHead, PolicyHead, ValueHead
from verl_lite.models.loading import load_model_config
from verl_lite.models.mtp import mtp_weights
from verl_lite.preflight import run_preflight
from verl_lite.rollout.interface import Request, Sampling, generate

OVERRIDE = f"+{MODEL}.override_config"
THETA = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
ROPES = {
    "longrope": {
        "original_max_position_embeddings": 8,
        "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16},
    },
    "dynamic": {"max_position_embeddings": 8, "rope_parameters": {"rope_type": "dynamic", "factor": 8.0}},
}


@pytest.fixture
def model_config(tiny, tmp_path):
    def preflight(model, *settings):
        overrides = tiny.overrides(tmp_path / "run", f"{MODEL}.path={model}", "reward.num_workers=0", *settings)
        return run_preflight(load_config(overrides)).context.inputs.actor.config

    return preflight


def batch_of(prompts, responses):
    columns = {"prompt_ids": prompts, "response_ids": responses}
    batch = Batch({name: Ragged.from_rows(rows, np.int32) for name, rows in columns.items()})
    return batch.with_columns(prefix=np.array([len(prompt) for prompt in prompts]))


def log_probs_of(source):
    engine = Engine(EngineSpec(PolicyHead, source, CPU, torch.float32, optim=OptimConfig()))
    return engine.forward(batch_of([[3, 4, 5]], [[6, 7, 8, 9]]), PassPlan(max_rows=1))["log_probs"].values


@pytest.mark.parametrize("family", ["Qwen2", "Qwen3.5 with vision", "Gemma 3"])
def test_verls_way_to_turn_on_yarn_keeps_the_models_own_base(family, model_config, tmp_path):
    model = save_family(tmp_path / "model", family, **(THETA if family == "Qwen2" else {}))
    before = transformers.AutoConfig.from_pretrained(model).get_text_config().rope_parameters
    after = model_config(
        model, f"{OVERRIDE}.rope_scaling.type=yarn", f"{OVERRIDE}.rope_scaling.factor=4.0"
    ).rope_parameters
    if family == "Gemma 3":
        assert after["sliding_attention"] == before["sliding_attention"]
        before, after = before["full_attention"], after["full_attention"]
    assert after.items() >= (before | {"rope_type": "yarn", "factor": 4.0}).items()


def test_scaling_that_is_turned_off_or_given_in_two_forms(model_config, tmp_path):
    yarn = {"type": "yarn", "rope_type": "yarn", "factor": 4.0, "rope_theta": 1e6}
    qwen = save_family(tmp_path / "qwen", "Qwen2", rope_parameters=yarn)
    assert model_config(qwen, f"{OVERRIDE}.rope_scaling=null").rope_parameters == THETA["rope_parameters"]
    both = "{rope_scaling: {rope_type: linear, factor: 2.0}, rope_parameters: {sliding_attention: {rope_theta: 50.0}}}"
    rope = model_config(save_family(tmp_path / "gemma", "Gemma 3"), f"{OVERRIDE}={both}").rope_parameters
    assert (rope["full_attention"]["factor"], rope["sliding_attention"]["rope_theta"]) == (2, 50)


def test_an_override_reaches_what_is_derived_from_it_or_named_otherwise(model_config, tmp_path):
    qwen = save_family(tmp_path / "qwen", "Qwen2", **THETA)
    window = f"{OVERRIDE}={{use_sliding_window: true, sliding_window: 4, max_window_layers: 1, rope_theta: 500.0}}"
    config = model_config(qwen, window, f"{OVERRIDE}.embd_pdrop=0.0")
    assert (config.layer_types, config.rope_parameters["rope_theta"]) == (["full_attention", "sliding_attention"], 500)
    gemma = save_family(tmp_path / "gemma", "Gemma 3 with vision")
    assert model_config(gemma, f"{OVERRIDE}.sliding_window=3").sliding_window == 3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("max_position_embedings=512", "has no such value. Did you mean max_position_embeddings"),
        ("sliding_window=4", "sliding_window=4: the model's config class makes it None"),
        ("rope_scaling={type: linear, factor: 2.0, facter: 3.0}", "Did you mean factor"),
        ("rope_scaling.factor=4.0", "scale nothing without a type"),
        ("attention_dropout=0.1", "dropout is always off"),
        ("temperature=0.5", "has no such value"),
        ("use_sliding_window=true", "no layer would have a window"),
        ("partial_rotary_factor=0.5", "rotates its whole heads"),
    ],
)
def test_an_override_that_would_not_reach_the_model_is_refused(override, message, model_config, tmp_path):
    with pytest.raises(ModelError, match=message):
        model_config(save_model(tmp_path / "model", "qwen2"), f"{OVERRIDE}.{override}")


@pytest.mark.parametrize("rope", ROPES)
def test_each_sequence_has_the_rotary_frequencies_of_its_own_length(rope, tmp_path):
    save_model(tmp_path, "phi3" if rope == "longrope" else "llama", initializer_range=0.2, **ROPES[rope])
    prompts = [[3, 4, 5]] * 3 + [[6, 7] * 5]
    responses = [[2, 3], [4, 5, 6] * 4, [7, 8] * 4, [9, 2, 3]]
    pairs = zip(prompts, responses, strict=True)
    expected = np.concatenate([plain.log_probs_and_entropy(plain.load(tmp_path), *pair)[0].detach() for pair in pairs])
    engine = Engine(EngineSpec(PolicyHead, ModelConfig(path=str(tmp_path)), CPU, torch.float32))
    for layout, rows in (("packed", 1), ("packed", 4), ("padded", 4)):
        if layout == "padded":
            engine.head.layout = layout
            engine.head.model.set_attn_implementation("sdpa")
        ours = engine.forward(batch_of(prompts, responses), PassPlan(max_rows=rows))["log_probs"].values
        np.testing.assert_allclose(ours, expected, atol=1e-4)

    requests = [
        Request(row, Context(np.array(prompt)), Sampling(10, temperature=0), 0)
        for row, prompt in enumerate(prompts[2:])
    ]
    requests.append(Request(2, Context(np.array([6, 7, 6, 7])), Sampling(3, temperature=0), 0))
    crowded = rollout_on(tmp_path, context=24, kv_cache_gb=1e-9)
    for drawn in (generate(rollout_on(tmp_path), requests), generate(crowded, requests)):
        for request, one in zip(requests, drawn, strict=True):
            np.testing.assert_allclose(
                one.columns["rollout_log_probs"], stock_generation(tmp_path, rope, request), atol=1e-4
            )
    assert len(set(map(tuple, tokens_of(drawn).values()))) > 1


def test_a_reward_models_rotary_frequencies_do_not_depend_on_its_batch(tmp_path):
    save_model(tmp_path, "phi3", initializer_range=0.2, pad_token_id=0, **ROPES["longrope"])
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=1)
    stock.save_pretrained(tmp_path)
    texts = [[3, 4, 5, 6], [6, 7] * 8]
    engine = Engine(EngineSpec(ClassifierHead, ModelConfig(path=str(tmp_path)), CPU, torch.float32))
    ours = engine.forward(batch_of([[3]] * 2, texts), PassPlan(max_rows=2))["logits"]
    np.testing.assert_allclose(ours, [stock(torch.tensor([text])).logits[0].detach() for text in texts], atol=1e-4)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_a_critic_that_was_trained_elsewhere_keeps_its_head(file, tmp_path):
    stock = transformers.AutoModelForTokenClassification.from_pretrained(save_model(tmp_path), num_labels=1)
    torch.nn.init.constant_(stock.score.bias, 0.5)
    stock.save_pretrained(tmp_path)
    if file.endswith(".bin"):
        (tmp_path / "model.safetensors").unlink()
        torch.save(stock.state_dict(), tmp_path / file)
    engine = Engine(EngineSpec(ValueHead, ModelConfig(path=str(tmp_path)), CPU, torch.float32))
    ours = engine.forward(batch_of([[3, 4]], [[5, 6]]), PassPlan(max_rows=1))["values"].values
    np.testing.assert_allclose(ours, stock(torch.tensor([[3, 4, 5]])).logits[0, 1:, 0].detach(), atol=1e-5)


def test_fp32_weights_in_a_bf16_checkpoint_are_not_rounded(tmp_path):
    file = save_family(tmp_path, "Qwen3.5 with vision") / "model.safetensors"
    stored = {name: one if name.endswith("A_log") else one.bfloat16() for name, one in load_file(file).items()}
    save_file(stored, file, {"format": "pt"})
    engine = Engine(EngineSpec(PolicyHead, ModelConfig(path=str(tmp_path)), CPU, torch.float32, optim=OptimConfig()))
    loaded = engine.head.model.state_dict()
    names = [name for name in stored if name.endswith("A_log")]
    assert names and all(torch.equal(loaded[name], stored[name]) for name in names)


@torch.no_grad()
def stock_generation(folder, rope, request):
    """Greedy log-probs. `longrope` computes everything again when it turns long, and `dynamic` keeps its cache."""
    model, tokens, cache, log_probs = plain.load(folder), request.prompt.tokens.tolist(), None, []
    for _ in range(request.sampling.max_tokens):
        output = model(torch.tensor([tokens[-1:] if cache else tokens]), past_key_values=cache)
        cache = output.past_key_values if rope == "dynamic" else None
        tokens.append(int(output.logits[0, -1].argmax()))
        log_probs.append(output.logits[0, -1].log_softmax(-1).max().item())
    return log_probs


def save_adapter(model, folder, targets=("q_proj", "down_proj")):
    adapter = LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=list(targets), init_lora_weights=False)
    get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), adapter).save_pretrained(folder)
    return folder


def test_an_adapter_for_the_language_model_alone_loads_into_its_multimodal_checkpoint(tmp_path):
    model = save_family(tmp_path / "model", "Qwen3.5 with vision")
    adapter = save_adapter(model, tmp_path / "adapter")
    stock = PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(model), adapter)
    expected = plain.log_probs_and_entropy(stock, [3, 4, 5], [6, 7, 8, 9])[0].detach()
    ours = log_probs_of(ModelConfig(path=str(model), lora_adapter_path=str(adapter)))
    np.testing.assert_allclose(ours, expected, atol=1e-4)
    assert np.abs(ours - log_probs_of(ModelConfig(path=str(model)))).max() > 0.1


@pytest.mark.parametrize(("fault", "message"), [("renamed", "match no layer"), ("dropped", "lacks tensors")])
def test_an_adapter_with_a_tensor_that_has_no_place_is_refused(fault, message, model_config, tiny, tmp_path):
    file = save_adapter(tiny.model, tmp_path / "adapter") / "adapter_model.safetensors"
    first, *others = load_file(file).items()
    renamed = [(first[0].replace("layers.0", "layers.7"), first[1])] if fault == "renamed" else []
    save_file(dict(others + renamed), file)
    with pytest.raises(ModelError, match=message):
        model_config(tiny.model, f"{MODEL}.lora_adapter_path={file.parent}")


def test_an_adapter_that_changes_the_base_weights_is_refused(model_config, tiny, tmp_path):
    file = save_adapter(tiny.model, tmp_path / "adapter") / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"init_lora_weights": "pissa"}))
    with pytest.raises(ModelError, match="changes the base weights"):
        model_config(tiny.model, f"{MODEL}.lora_adapter_path={file.parent}")


@pytest.mark.parametrize("excluded", ["'.*experts.*'", "[experts]"])
def test_an_exclusion_that_peft_would_pass_over_is_refused(excluded, model_config, tmp_path):
    model = save_family(tmp_path / "model", "Qwen3-MoE")
    with pytest.raises(ModelError, match=r"in spite of \S+exclude_modules"):
        model_config(model, f"{MODEL}.lora_rank=2", f"{MODEL}.exclude_modules={excluded}")
    model_config(model, f"{MODEL}.lora_rank=2", f"{MODEL}.exclude_modules=[o_proj]")


def test_layers_that_an_override_has_cut_are_no_mtp_weights(tmp_path):
    file = save_model(tmp_path) / "model.safetensors"
    save_file(load_file(file) | {"model.layers.2.eh_proj.weight": torch.ones(2)}, file)
    cut = load_model_config(ModelConfig(path=str(tmp_path), override_config={"num_hidden_layers": 1}))
    assert list(mtp_weights(ModelConfig(path=str(tmp_path)), cut, torch.float32)) == ["model.layers.1.eh_proj.weight"]


def test_an_encoder_is_refused(model_config, tmp_path):
    with pytest.raises(ModelError, match="it is an encoder"):
        model_config(save_model(tmp_path / "model", "bert"))


def test_files_that_only_an_index_names_train_and_mtp_weights_reach_the_export(one_step, tmp_path, capsys):
    model = save_family(tmp_path / "model", "GLM-4 MoE", num_nextn_predict_layers=1)
    stored = load_file(model / "model.safetensors")
    extra = {"model.layers.2.eh_proj.weight": torch.randn(8, 8), "mtp.fc.weight": torch.randn(4, 4)}
    (model / "model.safetensors").unlink()
    files = {"layers-3.safetensors": stored, "outside.safetensors": extra}
    for name, tensors in files.items():
        save_file(tensors, model / name, {"format": "pt"})
    index = {"metadata": {}, "weight_map": {tensor: name for name, tensors in files.items() for tensor in tensors}}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    run = one_step(model, workers=1)

    assert main(["export", str(run.folder), "--out", str(tmp_path / "out")]) == 0
    names = json.loads((tmp_path / "out" / "model.safetensors.index.json").read_text())["weight_map"]
    assert names.keys() == index["weight_map"].keys()
    assert all(torch.equal(load_file(tmp_path / "out" / names[name])[name], extra[name]) for name in extra)
    assert relative_gap(dict(plain.load(tmp_path / "out").named_parameters()), run.weights(1)) == 0
    shutil.rmtree(model)
    assert main(["export", str(run.folder), "--out", str(tmp_path / "lost")]) == 2
    assert "multi-token-prediction weights are in the base model" in capsys.readouterr().err


OWN_CODE = {
    "configuration_own.py": """
from transformers import LlamaConfig

class OwnConfig(LlamaConfig):
    model_type = "own"
""",
    "modeling_own.py": """
from transformers import LlamaForCausalLM

from .configuration_own import OwnConfig

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
""",
}


def test_a_model_with_its_own_code_trains_with_a_critic_and_is_exported_with_that_code(one_step, tmp_path):
    model = save_model(tmp_path / "model")
    for name, code in OWN_CODE.items():
        (model / name).write_text(code)
    classes = {"AutoConfig": "configuration_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
    own = {"model_type": "own", "architectures": ["OwnForCausalLM"], "auto_map": classes}
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | own))
    run = one_step(model, f"{MODEL}.trust_remote_code=true", "algorithm.adv_estimator=gae", workers=1)
    shutil.rmtree(model)
    assert main(["export", str(run.folder), "--out", str(tmp_path / "out"), "--trust-remote-code"]) == 0
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True)
    assert type(exported).__name__ == "OwnForCausalLM"
    assert relative_gap(dict(exported.named_parameters()), run.weights(1)) == 0


@pytest.mark.parametrize("family", ["Llama 4", "Bamba, a Mamba hybrid"])
def test_ppo_on_a_backbone_for_which_transformers_has_no_classifier(family, one_step, tmp_path):
    run = one_step(save_family(tmp_path / "model", family), "algorithm.adv_estimator=gae")
    gradient = run.first_gradient("critic")
    assert gradient["score.weight"].any() and gradient["model.embed_tokens.weight"].any()
    assert not any("lm_head" in name for name in gradient)


def test_a_sync_that_loses_one_attention_layer_is_refused_in_bf16(train, tmp_path, monkeypatch):
    (tmp_path / "zeroing.py").write_text(
        "from verl_lite.rollout.hf.engine import HfRollout\n"
        "load = HfRollout.load_weights\n"
        "def lossy(rollout, weights, version):\n"
        "    load(rollout, ((k, v * 0 if '1.self_attn.k_proj' in k else v) for k, v in weights), version)\n"
        "HfRollout.load_weights = lossy\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModelError, match=r"hf rollout on rank 0. It lacks 8,1\d\d values of layer 1's matrices"):
        train(f"{MODEL}.external_lib=zeroing", "trainer.precision=bf16", fresh=True)


@pytest.mark.parametrize(("sampling", "tolerance"), [("top_k=-1", 0.1), ("top_k=3", 1e-4)])
def test_the_entropy_also_covers_responses_with_no_advantage(sampling, tolerance, one_step, tmp_path):
    model = save_model(tmp_path / "model", initializer_range=0.3)
    settings = ["reward.custom_reward_function.name=constant", f"{ROLLOUT}.{sampling}", f"{ROLLOUT}.n=32"]
    run = one_step(model, *settings, f"{ACTOR}.optim.lr=0", workers=1)
    stock = plain.load(model)
    exact = [
        plain.log_probs_and_entropy(stock, line["prompt_ids"], line["response_ids"])[1] for line in run.responses()
    ]
    assert run.metrics[0]["actor/skipped_responses"] > 0.99
    assert run.metrics[0]["actor/entropy"] == pytest.approx(torch.cat(exact).mean().item(), abs=tolerance)


# Gemma 4's layers differ in head size. xLSTM caps its logits under a name of its own, and small ones hardly show it.
@pytest.mark.parametrize("model_type", ["gemma4_text", "xlstm"])
def test_a_type_with_unusual_layers_gives_the_stock_results(model_type, tmp_path):
    _, gaps = gaps_to_stock(stock_model(model_type, tmp_path), ModelConfig(path=str(tmp_path)))
    assert max(gaps.values()) < LARGEST_GAP
