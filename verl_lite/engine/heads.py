"""What a role reads from a model. Each head is FSDP's root, so its output layer is gathered when it runs."""

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from verl_lite.batch import Batch
from verl_lite.config.plan import PassPlan
from verl_lite.engine.experts import Routers
from verl_lite.engine.kernels import Kernel
from verl_lite.engine.logits import Entropy, LogitOptions, read_hidden_states, read_logits
from verl_lite.engine.lora import as_one_product
from verl_lite.engine.multimodal import backbone_of
from verl_lite.engine.packing import Pack
from verl_lite.engine.padding import PaddedRows
from verl_lite.engine.top_tokens import likeliest, log_probs_at
from verl_lite.engine.ulysses import sequence_group
from verl_lite.engine.varlen import sdpa, soft_cap

LOGITS_IN_A_CHUNK = {"cpu": 1 << 22, "cuda": 1 << 27}
# A padded token counts as this many of the budget, since recurrent layers keep far more for the backward pass.
PADDED_COST = 4
Layout = Literal["packed", "padded", "single"]


class Head(nn.Module):
    auto_class: ClassVar[Any]
    config_values: ClassVar[dict[str, Any]] = {}
    new_weights: ClassVar[tuple[str, ...]] = ()
    per_token: ClassVar[bool] = True

    def __init__(self, model: Any) -> None:
        """It starts on the path that serves any model. `engine.parity` moves it to the fastest that is exact."""
        super().__init__()
        self.model, self.config = model, model.config.get_text_config()
        self._backbone = backbone_of(model).__call__  # As a module, it would be registered a second time.
        self.layout: Layout = "single"
        self.reads_hidden_states = self.fuses_logits = False
        self.kernel: Kernel = sdpa
        self.routers: Routers | None = None

    @property
    def packs(self) -> bool:
        return self.layout == "packed"

    def limits(self, batch: Batch, plan: PassPlan) -> tuple[int | None, int | None]:
        """The most rows, or tokens, in a micro-batch."""
        if self.layout == "single":
            return 1, None
        return plan.max_rows, plan.max_tokens and max(1, plan.max_tokens // (1 if self.packs else PADDED_COST))

    def prepare(self, micro: Batch, plan: PassPlan, device: torch.device) -> Any:
        if self.packs:
            return Pack(micro, self.kernel, sequence_group(plan.sequence_parallel), device)
        return PaddedRows(micro, device)

    def hidden_states(self, pack: Pack | PaddedRows) -> Tensor:
        """The last hidden states of the tokens that predict a response token."""
        return self._backbone(**pack.model_inputs()).last_hidden_state.flatten(0, 1).index_select(0, pack.sources)


class PolicyHead(Head):
    """Log-probs of the response tokens, and their entropy. With `teacher_top_ids`, also `log_probs_at` those.

    With `top`, it gives the likeliest tokens instead: how many, and among how many first ids.
    """

    auto_class = AutoModelForCausalLM

    def limits(self, batch: Batch, plan: PassPlan) -> tuple[int | None, int | None]:
        """A model that changes its logits after the output layer gives them all at once."""
        rows, tokens = super().limits(batch, plan)
        if tokens and not self.reads_hidden_states:
            tokens = min(tokens, max(1, 2 * LOGITS_IN_A_CHUNK[self.model.device.type] // self.config.vocab_size))
        return rows, tokens

    def forward(
        self,
        pack: Pack | PaddedRows,
        temperature: float = 1.0,
        entropy: Entropy = "none",
        top: tuple[int, int] | None = None,
        expert_loads: Tensor | None = None,
    ) -> dict[str, Tensor]:
        if self.reads_hidden_states:
            layer, cap = self.model.get_output_embeddings(), getattr(self.config, "final_logit_softcapping", None)
            hidden, weight = as_one_product(layer, self.hidden_states(pack))
        else:
            hidden = self.model(**pack.model_inputs()).logits.flatten(0, 1).index_select(0, pack.sources)

        def distribution(rows: Tensor) -> Tensor:
            logits = soft_cap(nn.functional.linear(rows, weight, layer.bias), cap) if self.reads_hidden_states else rows
            return (logits.float() / temperature).log_softmax(-1)

        most_logits = LOGITS_IN_A_CHUNK[hidden.device.type]
        rows = max(1, most_logits // self.config.vocab_size)
        if top:
            outputs = likeliest(hidden, distribution, rows, *top)
        elif self.reads_hidden_states:
            options = LogitOptions(temperature, entropy, cap, most_logits, self.fuses_logits)
            outputs = read_hidden_states(hidden, weight, layer.bias, pack.targets, options)
        else:
            outputs = read_logits(hidden, pack.targets, temperature, entropy)
        if (other_ids := pack.column("teacher_top_ids")) is not None:
            outputs["log_probs_at"] = log_probs_at(hidden, distribution, rows, other_ids)
        if self.routers:
            outputs |= self.routers.read(pack, expert_loads)
        return {name: pack.assemble(values) for name, values in outputs.items()}


class ValueHead(Head):
    """The value of the state before each response token."""

    auto_class = AutoModelForSequenceClassification
    config_values: ClassVar[dict[str, Any]] = {"num_labels": 1}
    new_weights = ("score.",)

    def forward(self, pack: Pack | PaddedRows) -> dict[str, Tensor]:
        return {"values": pack.assemble(self.model.score(self.hidden_states(pack))[:, 0].to(torch.float32, copy=True))}


class ClassifierHead(Head):
    """A sequence classifier's logits for the tokens in `response_ids`. It may be an encoder, so it is not packed."""

    auto_class = AutoModelForSequenceClassification
    per_token = False

    def limits(self, batch: Batch, plan: PassPlan) -> tuple[int | None, int | None]:
        if self._pad_id() is None:
            return 1, None
        longest = int(batch["response_ids"].lengths.max(initial=1))
        return plan.max_rows or max(1, (plan.max_tokens or 0) // longest), None

    def prepare(self, micro: Batch, plan: PassPlan, device: torch.device) -> tuple[Tensor, Tensor]:
        texts = micro["response_ids"]
        present = torch.arange(int(texts.lengths.max())) < torch.tensor(texts.lengths)[:, None]
        input_ids = torch.full(present.shape, self._pad_id() or 0)
        input_ids[present] = torch.tensor(texts.values, dtype=torch.int64)
        return input_ids.to(device), present.long().to(device)

    def forward(self, inputs: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        return {"logits": self.model(input_ids=inputs[0], attention_mask=inputs[1]).logits.float()}

    def _pad_id(self) -> int | None:
        return getattr(self.config, "pad_token_id", None)
