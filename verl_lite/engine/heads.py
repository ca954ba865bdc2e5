"""What a role reads from a model. Each head is FSDP's root, so its output layer is gathered when it runs."""

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from verl_lite.attention.kernels import Kernel
from verl_lite.attention.linear import CHUNK, linear_layers
from verl_lite.attention.ulysses import sequence_group
from verl_lite.attention.varlen import sdpa, soft_cap
from verl_lite.batch import Batch
from verl_lite.config.plan import PassPlan
from verl_lite.devices.transfer import to_device
from verl_lite.engine.experts import Routers
from verl_lite.engine.logits import Entropy, LogitOptions, read_hidden_states, read_logits
from verl_lite.engine.packing import Pack
from verl_lite.engine.padding import PaddedRows
from verl_lite.engine.replay import Replay
from verl_lite.engine.top_tokens import among_the_kept, likeliest_tokens, log_probs_at, logits_at
from verl_lite.models.lora import as_one_product
from verl_lite.models.multimodal import without_output_layer
from verl_lite.models.rope import Rotary
from verl_lite.models.value_model import WithValueHead
from verl_lite.models.vision import Vision

LOGITS_IN_A_CHUNK = {"cpu": 1 << 22, "cuda": 1 << 27}
# A padded model's or a hybrid's token counts as this many of the budget: its layers keep more for the backward pass.
PADDED_COST = 4
# A micro-batch is one row with no padding, a row for each sequence, or one sequence alone.
Layout = Literal["packed", "padded", "single"]


class Head(nn.Module):
    """A model, and how a micro-batch goes into it. A subclass's `forward` says what comes out.

    A head starts on the path that serves any model. `engine.parity` moves it to the fastest path that is exact.
    """

    auto_class: ClassVar[Any]
    config_values: ClassVar[dict[str, Any]] = {}
    new_weights: ClassVar[tuple[str, ...]] = ()  # Prefixes of the weights that a checkpoint may lack.
    per_token: ClassVar[bool] = True  # Whether an output has a value for each response token, or one for each row.

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.config = model.config.get_text_config()
        self._backbone = without_output_layer(model).__call__  # As a module, it would be registered a second time.
        self.layout: Layout = "single"
        self.reads_hidden_states = False  # Whether we apply the output layer ourselves, or read the model's logits.
        self.fuses_logits = False
        self.kernel: Kernel = sdpa
        self.routers: Routers | None = None
        self.replay: Replay | None = None
        self.vision: Vision | None = None
        self.rotary = Rotary(model)
        self._is_recurrent = bool(linear_layers(model))

    @property
    def packs(self) -> bool:
        return self.layout == "packed"

    @property
    def least_row_cost(self) -> int:
        """In tokens. However short a hybrid's row is, it has a state of its own and is padded to a chunk."""
        return CHUNK if self._is_recurrent else 0

    @property
    def logit_softcap(self) -> float | None:
        return getattr(self.config, "final_logit_softcapping", None)

    def limits(self, batch: Batch, plan: PassPlan, device: torch.device) -> tuple[int | None, int | None]:
        """The most rows and the most tokens in a micro-batch. None is no limit."""
        if self.layout == "single":
            return 1, None
        max_tokens = plan.max_tokens
        if max_tokens and (self._is_recurrent or not self.packs):
            max_tokens = max(1, max_tokens // PADDED_COST)
        return plan.max_rows, max_tokens

    def with_rope_kinds(self, batch: Batch) -> Batch:
        """Where a sequence's length decides its rotary frequencies, only rows of one kind can share a prefix."""
        if not self.rotary.rule or "prompt_ids" not in batch:
            return batch
        lengths = batch["prompt_ids"].lengths + batch["response_ids"].lengths
        return batch.with_columns(rope_kind=self.rotary.rule.kind(lengths))

    def prepare(self, micro_batch: Batch, plan: PassPlan, device: torch.device) -> Any:
        """The input of `forward`. Preparing sets the rotary lengths, so the next pass must be this micro-batch's."""
        inputs: Pack | PaddedRows
        if self.packs:
            both_ways = bool(self.vision and self.vision.attends_both_ways)
            group = sequence_group(plan.sequence_parallel)
            inputs = Pack(self.with_rope_kinds(micro_batch), self.kernel, group, device, both_ways)
        else:
            inputs = PaddedRows(micro_batch, device)
        if self.rotary.rule:
            self.rotary.lengths = to_device(inputs.sequence_lengths, device)
        if self.replay:
            self.replay.prepare(inputs, list(micro_batch.columns.get("routes", [None] * len(micro_batch))))
        return inputs

    def hidden_states(self, inputs: Pack | PaddedRows) -> Tensor:
        """The last hidden states of the tokens that predict a response token."""
        hidden = self._backbone(**_arguments(inputs)).last_hidden_state
        return hidden.flatten(0, 1).index_select(0, inputs.sources)


def _arguments(inputs: Pack | PaddedRows) -> dict[str, Any]:
    pictures = {"pictures": inputs.pictures} if inputs.pictures else {}
    return inputs.model_inputs() | pictures


class PolicyHead(Head):
    """A language model's `log_probs` of the response tokens, and their `entropy`."""

    auto_class = AutoModelForCausalLM

    def limits(self, batch: Batch, plan: PassPlan, device: torch.device) -> tuple[int | None, int | None]:
        max_rows, max_tokens = super().limits(batch, plan, device)
        if max_tokens and not self.reads_hidden_states:
            # A model that changes its logits after the output layer gives them all at once, so they must fit.
            tokens_that_fit = 2 * LOGITS_IN_A_CHUNK[device.type] // self.config.vocab_size
            max_tokens = min(max_tokens, max(1, tokens_that_fit))
        return max_rows, max_tokens

    def forward(
        self,
        inputs: Pack | PaddedRows,
        temperature: float = 1.0,
        entropy: Entropy = "none",
        top: tuple[int, int] | None = None,
        expert_loads: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """For distillation, a batch with `teacher_top_ids` also gets the `log_probs_at` those ids.
        In a batch with `kept_ids`, the `log_probs` are normalised over those.

        `top=(k, vocab_size)` gives the k likeliest of the first `vocab_size` ids instead of the response's tokens.
        """
        # `features` has a row for each target: its hidden state, or else its logits.
        if self.reads_hidden_states:
            output_layer = self.model.get_output_embeddings()
            features, weight = as_one_product(output_layer, self.hidden_states(inputs))
        else:
            features = self._stock_logits(inputs)

        def log_softmax(some_features: Tensor) -> Tensor:
            logits = some_features
            if self.reads_hidden_states:
                logits = nn.functional.linear(some_features, weight, output_layer.bias)
                logits = soft_cap(logits, self.logit_softcap)
            return (logits.float() / temperature).log_softmax(-1)

        chunk_logits = LOGITS_IN_A_CHUNK[features.device.type]
        chunk_rows = max(1, chunk_logits // self.config.vocab_size)
        if top:
            k, vocab_size = top
            outputs = likeliest_tokens(features, log_softmax, chunk_rows, k, vocab_size)
        elif self.reads_hidden_states:
            options = LogitOptions(temperature, entropy, self.logit_softcap, chunk_logits, self.fuses_logits)
            outputs = read_hidden_states(features, weight, output_layer.bias, inputs.targets, options)
        else:
            outputs = read_logits(features, inputs.targets, temperature, entropy)

        kept_ids = inputs.column("kept_ids")
        if kept_ids is not None and not top:
            ids = kept_ids.clamp(min=0)
            if self.reads_hidden_states:
                at_kept = logits_at(features, weight, output_layer.bias, chunk_logits, ids)
                at_kept = soft_cap(at_kept, self.logit_softcap)
            else:
                at_kept = features.gather(-1, ids)
            outputs["log_probs"] = among_the_kept(outputs["log_probs"], at_kept.float() / temperature, kept_ids)
        teacher_top_ids = inputs.column("teacher_top_ids")
        if teacher_top_ids is not None:
            outputs["log_probs_at"] = log_probs_at(features, log_softmax, chunk_rows, teacher_top_ids)
        if self.replay:
            self.replay.count(inputs)
        if self.routers:
            outputs |= self.routers.read(inputs, expert_loads)
        return {name: inputs.assemble(values) for name, values in outputs.items()}

    def _stock_logits(self, inputs: Pack | PaddedRows) -> Tensor:
        logits = self.model(**_arguments(inputs)).logits
        return logits.flatten(0, 1).index_select(0, inputs.sources)


class ValueHead(Head):
    """The value of the state before each response token."""

    auto_class = WithValueHead
    config_values: ClassVar[dict[str, Any]] = {"num_labels": 1}
    new_weights = ("score.",)

    def forward(self, inputs: Pack | PaddedRows) -> dict[str, Tensor]:
        scores = self.model.score(self.hidden_states(inputs))
        values = scores[:, 0].float() + self.model.score_bias
        return {"values": inputs.assemble(values)}


class ClassifierHead(Head):
    """A sequence classifier's logits for the tokens in `response_ids`. An encoder may serve, so nothing is packed."""

    auto_class = AutoModelForSequenceClassification
    per_token = False

    def limits(self, batch: Batch, plan: PassPlan, device: torch.device) -> tuple[int | None, int | None]:
        if self._pad_id() is None:
            return 1, None
        if plan.max_rows:
            return plan.max_rows, None
        longest = int(batch["response_ids"].lengths.max(initial=1))
        return max(1, (plan.max_tokens or 0) // longest), None

    def prepare(self, micro_batch: Batch, plan: PassPlan, device: torch.device) -> tuple[Tensor, Tensor]:
        """The token ids, padded on the right, and their attention mask."""
        texts = micro_batch["response_ids"]
        is_token = torch.arange(int(texts.lengths.max())) < torch.tensor(texts.lengths)[:, None]
        input_ids = torch.full(is_token.shape, self._pad_id() or 0)
        input_ids[is_token] = torch.tensor(texts.values, dtype=torch.int64)
        if self.rotary.rule:
            # Padding counts as the longest row, or its positions would make a short row's frequencies long ones.
            lengths = torch.where(is_token, is_token.sum(1, keepdim=True), is_token.shape[1])
            self.rotary.lengths = lengths.to(device)
        return input_ids.to(device), is_token.long().to(device)

    def forward(self, inputs: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        input_ids, attention_mask = inputs
        return {"logits": self.model(input_ids=input_ids, attention_mask=attention_mask).logits.float()}

    def _pad_id(self) -> int | None:
        return getattr(self.config, "pad_token_id", None)
