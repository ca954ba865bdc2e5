"""A real step on two workers for each family, against stock transformers.

`WRITE_TABLE=1 make test ARGS="tests/models/test_families.py -m ''"` writes the table in docs/models.md.
"""

import json
import os
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests import plain
from tests.models.families import FAMILIES, quantize, save_family
from tests.runs import ROOT, relative_gap
from verl_lite.cli.main import main

MANUAL = ROOT / "docs" / "models.md"
QUICK = ("Llama 4", "Qwen3.5 with vision", "gpt-oss", "DeepSeek-V3")


def gradient_gap(run, model):
    lines = run.responses()
    expected = plain.policy_gradient(model, lines, plain.grpo_advantages(lines))
    return relative_gap(run.first_gradient(), {name: one for name, one in expected.items() if one is not None})


def check_export(run, model, out):
    """It has the original's class and tensors. Those that were not trained, as a tower's, are the original's."""
    assert main(["export", str(run.folder), "--out", str(out)]) == 0
    ours, theirs = (json.loads((folder / "config.json").read_text()) for folder in (out, model))
    assert ours["architectures"] == theirs["architectures"] and "quantization_config" not in ours
    layouts = [{k: v.shape for k, v in load_file(one / "model.safetensors").items()} for one in (out, model)]
    assert layouts[0] == layouts[1]
    exported, original, trained = dict(plain.load(out).named_parameters()), plain.load(model), run.weights(1)
    torch.testing.assert_close(exported, dict(original.named_parameters()) | trained, atol=0, rtol=0)
    torch.testing.assert_close(dict(plain.load(out).named_buffers()), dict(original.named_buffers()), atol=0, rtol=0)
    assert relative_gap(trained, {name: original.get_parameter(name) for name in trained}) > 1e-4
    assert not any("vis" in name or "projector" in name for name in run.saved(1))
    assert (out / "preprocessor_config.json").exists() == (model / "preprocessor_config.json").exists()


@pytest.mark.parametrize("name", [pytest.param(one, marks=[pytest.mark.slow] * (one not in QUICK)) for one in FAMILIES])
def test_a_family_trains_as_stock_transformers_does_and_as_the_manual_says(name, one_step, tmp_path, caplog, capsys):
    caplog.set_level("INFO")
    run = one_step(model := save_family(tmp_path / "model", name))
    gaps = gradient_gap(run, model), run.metrics[0]["training/rollout_log_probs_diff_max"]
    assert max(gaps) < 1e-4
    check_export(run, model, tmp_path / "export")

    path = "packed" if "The actor runs with cpu_flash attention" in caplog.text else "padded"
    assert re.search(rf"layout +{path}", "".join(capsys.readouterr()))
    if path == "padded":
        assert "stock forward, in padded batches" in caplog.text and "rollout runs with padded batches" in caplog.text
    # The table of speeds, which comes before this heading, has rows of the same names.
    speeds, heading, families = MANUAL.read_text().partition("## Families")
    if os.environ.get("WRITE_TABLE"):
        row = f"| {name} | {path} | {gaps[0]:.0e} | {gaps[1]:.0e} | equal |"
        families = re.sub(rf"(?m)^\| {re.escape(name)} \|.*$", row, families)
        MANUAL.write_text(speeds + heading + families)
    assert f"| {name} | {path} |" in families and f"| {name} | {path} |" not in speeds


@pytest.mark.parametrize(("name", "method"), [("DeepSeek-V3", "fp8"), ("gpt-oss", "mxfp4")])
def test_a_quantized_checkpoint_trains_and_exports_as_the_weights_that_it_stands_for(name, method, one_step, tmp_path):
    model = save_family(tmp_path / "model", name)
    quantize(model, exact := shutil.copytree(model, tmp_path / "exact"), method)
    run = one_step(model)
    assert gradient_gap(run, exact) < 1e-4 and run.metrics[0]["training/rollout_log_probs_diff_max"] < 1e-4
    check_export(run, exact, tmp_path / "export")

    assert main(["export", str(run.folder), "--out", str(tmp_path / "half"), "--dtype", "bf16"]) == 0
    whole, half = (load_file(tmp_path / folder / "model.safetensors") for folder in ("export", "half"))
    in_fp32 = ("e_score_correction_bias", "mlp.gate.weight")
    expected = {key: one if key.endswith(in_fp32) else one.bfloat16() for key, one in whole.items()}
    torch.testing.assert_close(half, expected, atol=0, rtol=0)
    assert json.loads((tmp_path / "half" / "config.json").read_text())["dtype"] == "bfloat16"
