import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.engine.test_architectures import engine_for, requests
from tests.tiny import save_model
from verl_lite.config.plan import PassPlan
from verl_lite.config.roles import OptimConfig
from verl_lite.models.flops import FlopCounter, peak_flops


@pytest.mark.parametrize("window", [None, 4])
def test_the_count_is_torchs_for_the_products_and_a_sum_over_visible_keys_for_attention(window, tmp_path):
    engine, batch = engine_for(save_model(tmp_path, "mistral", sliding_window=window), optim=OptimConfig()), requests()
    batch = batch.select("prefix", "prompt_ids").with_columns(response_ids=batch["prompt_ids"])
    with FlopCounterMode(display=False) as counter:
        engine.train_step(batch, PassPlan(max_tokens=999), lambda outputs, _: (outputs["log_probs"].sum(), {}), 0.0)
    positions = engine.head.prepare(batch, PassPlan(), torch.device("cpu")).position_ids
    attention = (positions + 1).clamp(max=window or 999).sum().item() * 2 * 12 * 4 * 32
    products = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert FlopCounter(engine.head.model).of_update(batch) == pytest.approx(products + attention)


@pytest.mark.parametrize(
    ("name", "peak"), [("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("NVIDIA H200", 989)]
)
def test_a_known_gpu_has_its_data_sheets_peak(name, peak, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    assert peak_flops.__wrapped__(torch.device("cuda"), torch.bfloat16) == peak * 1e12
