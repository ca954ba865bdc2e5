"""Multimodal and quantized checkpoints, beyond one step of GRPO."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.engine.test_architectures import engine_for
from tests.models.families import quantize, save_family
from tests.runs import ACTOR, MODEL
from verl_lite.cli.main import main
from verl_lite.config.roles import ModelConfig
from verl_lite.models.loading import load_model_config


def test_ppo_on_a_multimodal_model_resumes_and_its_export_names_the_base_that_has_the_towers(train, tmp_path, capsys):
    model = save_family(tmp_path / "model", "Gemma 3 with vision")
    ppo = ("algorithm.adv_estimator=gae", f"critic.model.path={model}", f"{ACTOR}.use_kl_loss=true")
    settings = (f"{MODEL}.path={model}", *ppo, f"{ACTOR}.freeze_vision_tower=true", "trainer.save_freq=1")
    run = train(*settings, "trainer.total_training_steps=1")
    assert [line["step"] for line in train(*settings, folder=run.folder).metrics] == [1, 2]
    assert not any("vision" in name for name in run.saved(2, "critic"))

    shutil.move(model, tmp_path / "moved")
    export = ["export", str(run.folder), "--out", str(tmp_path / "out")]
    assert main(export) == 2 and "its towers are in the base model" in capsys.readouterr().err
    assert main([*export, "--base-model", str(tmp_path / "moved")]) == 0


def test_an_override_of_the_language_models_config_keeps_its_other_values(tmp_path):
    path, override = str(save_family(tmp_path, "Gemma 3 with vision")), {"text_config": {"sliding_window": 9}}
    config = load_model_config(ModelConfig(path=path, override_config=override)).text_config
    assert (config.sliding_window, config.hidden_size) == (9, 128)


@pytest.mark.parametrize(
    ("quantization", "code", "says"),
    [
        ({"quant_method": "awq", "bits": 4}, 2, "quantized with awq, and only FP8 and MXFP4"),
        ({"load_in_4bit": True}, 2, "quantized with bitsandbytes"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 0, "FP8 weights are dequantized"),
    ],
)
def test_check_says_what_becomes_of_a_quantized_checkpoint(quantization, code, says, tiny, tmp_path, capsys):
    config = shutil.copytree(tiny.model, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": quantization}))
    assert main(["check", *tiny.overrides(tmp_path / "run", f"{MODEL}.path={config.parent}")]) == code
    assert says in "".join(capsys.readouterr())


def test_scales_that_transformers_would_not_apply_are_an_error(tmp_path):
    model = save_family(tmp_path / "model", "Llama")
    quantize(model, shutil.copytree(model, tmp_path / "exact"), "fp8")
    stored = load_file(model / "model.safetensors")
    save_file({name.removesuffix("_inv"): one for name, one in stored.items()}, model / "model.safetensors")
    with pytest.raises(ValueError, match="does not apply these scales"):
        engine_for(model)
