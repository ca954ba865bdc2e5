"""What one pass of a model takes on a device, beyond the weights and moments that stay there.

Each sum is one moment of FSDP2's schedule. tests/simulated/test_memory.py holds them to the peak on fake tensors.
"""

from dataclasses import dataclass

from verl_lite.config.roles import FsdpConfig
from verl_lite.engine.logits import CHUNKS_KEPT
from verl_lite.engine.offload import PIECE, STREAMS
from verl_lite.models.facts import ModelFacts
from verl_lite.models.sizes import Unit

FP32 = 4


@dataclass(frozen=True)
class Pass:
    """`tokens` are those of the largest micro-batch on one rank. `width` is the bytes of a computed value."""

    model: ModelFacts
    is_trained: bool
    fsdp: FsdpConfig
    world_size: int
    width: int
    tokens: int
    logits_in_a_chunk: int
    uses_triton: bool
    expert_parallel: int = 1

    def forward_bytes(self) -> float:
        sizes = self.model.sizes
        in_a_layer = (3 * sizes.feed_forward + 2 * sizes.attention + 6 * sizes.hidden) * self.width + self._exchanged
        in_the_head = self.tokens * 2 * sizes.hidden * self.width + self._logits(chunks_kept=0)
        computing = self._gathered() + max(self.tokens * in_a_layer, in_the_head)
        return max(computing, self._gathering_the_root(), self._gathering_a_layer())

    def update_bytes(self, recomputes: bool) -> float:
        """In a later micro-batch, when the earlier ones' gradients are there already."""
        backward = self._backward(recomputes)
        staging = 2 * STREAMS * PIECE * FP32 if self.fsdp.optimizer_offload else 0
        return self._gradients() + max(backward, self._reducing_the_root(), self._gathering_the_root(), staging)

    def sent_bytes(self, recomputes: bool) -> float:
        """What a rank sends in one micro-batch of a mixture of experts, if it keeps no weights gathered."""
        gathers = 2 if self.is_trained and self.fsdp.reshard_after_forward else 1
        experts = self.model.sizes.experts
        assert experts

        def for_weights(parameters: float, trained: float, shards: float) -> float:
            return (gathers * parameters * self.width + self.is_trained * trained * FP32) * (1 - 1 / shards)

        size = self.expert_parallel
        in_experts = experts.layers * experts.weights.parameters
        trained_in_experts = experts.layers * experts.weights.trained
        dense = for_weights(
            self.model.parameters - in_experts, self.model.trained_parameters - trained_in_experts, self._shards
        )
        routed = for_weights(in_experts / size, trained_in_experts / size, self._shards / size)
        trips = 2 * (2 + recomputes if self.is_trained else 1)  # There and back, in each pass over a layer.
        one_trip = self.tokens * experts.choices * self.model.sizes.hidden * self.width * (1 - 1 / size)
        return dense + routed + experts.layers * trips * one_trip

    def _backward(self, recomputes: bool) -> float:
        """The peak is in the head, in the last layer or in the first."""
        sizes = self.model.sizes
        layer = self.tokens * (sizes.kept_bytes(self.width) + self._exchanged)
        kept = self.model.config.num_hidden_layers * (self.tokens * sizes.hidden * self.width if recomputes else layer)
        in_the_head = self._logits(CHUNKS_KEPT) + self.tokens * sizes.hidden * (12 + 3 * self.width)
        # The layer before it may still be in its reduce-scatter.
        reducing = self._layer.trained * FP32 if self._is_wrapped else 0
        in_a_layer = layer * recomputes + self.tokens * (2 * sizes.feed_forward + sizes.hidden) * self.width
        after_a_layer = sizes.layer.trained * FP32 / self._shards
        in_the_layers = self._layer.trained * self.width + reducing + max(in_a_layer, after_a_layer)
        at_the_start = kept + max(in_the_head, in_the_layers)
        at_the_end = self._all_reducing() + in_the_layers
        return self._gathered() + sizes.output_layer.trained * self.width + max(at_the_start, at_the_end)

    def _gradients(self) -> float:
        if self._keeps_gathered:
            return self._whole.trained * FP32
        return 0 if self.fsdp.offload_policy else self.model.trained_parameters * FP32 / self._shards

    def _gathered(self) -> float:
        """Whole weights in the compute precision, and the next layer's on their way."""
        if not self._is_wrapped:
            return 0
        sizes = self.model.sizes
        arriving = self._layer.parameters * self.width * (1 + 1 / self._shards)
        if self._keeps_gathered or not self.fsdp.reshard_after_forward:
            return self._whole.parameters * self.width + arriving
        return (sizes.root.parameters + self._layer.parameters) * self.width + arriving

    def _gathering_the_root(self) -> float:
        """The all-gather's output is copied out, and stays until the first layer has been gathered too."""
        if not self._is_wrapped:
            return 0
        sizes = self.model.sizes
        if self._shards > 1:
            return (2 * sizes.root.parameters + 2 * self._layer.parameters) * self.width
        fetched = FP32 if self.fsdp.offload_policy else 0
        return sizes.root.parameters * self.width + sizes.largest_tensor * (self.width + fetched)

    def _gathering_a_layer(self) -> float:
        """The all-gather's output and its copy, beside the output for the layer before."""
        if self._shards == 1:
            return 0
        return self._gathered() + self._layer.parameters * self.width

    def _reducing_the_root(self) -> float:
        """The embeddings' whole gradient, its copy in fp32, and this rank's share of the sum."""
        root = self.model.sizes.root.trained
        if not self._is_wrapped:
            return 2 * self.model.sizes.largest_tensor * FP32 if root else 0
        if self._keeps_gathered:
            return self._whole.parameters * self.width + root * FP32
        lingering = self.model.sizes.largest_tensor * self.width if self._shards > 1 else 0
        return root * FP32 + max(root * self.width, root * FP32 / self._shards + lingering) + self._all_reducing()

    def _all_reducing(self) -> float:
        """With replicas, FSDP holds each layer's new shard of the gradient until the backward pass ends."""
        in_layers = self.model.trained_parameters - self.model.sizes.root.trained
        return in_layers * FP32 / self._shards if self._shards < self.world_size and not self._keeps_gathered else 0

    def _logits(self, chunks_kept: int) -> float:
        vocabulary = self.model.config.vocab_size if self.model.sizes.output_layer.parameters else 0
        whole = self.tokens * vocabulary
        kept = min(whole, chunks_kept * self.logits_in_a_chunk)
        # Three chunks are in use at once. Plain torch also makes copies in fp32.
        in_use = 3 * self.width + (0 if self.uses_triton else 3 * FP32)
        return kept * self.width + min(whole, self.logits_in_a_chunk) * in_use

    @property
    def _layer(self) -> Unit:
        """What a rank gathers of the largest layer."""
        return self._without_others_experts(self.model.sizes.layer, layers=1)

    @property
    def _whole(self) -> Unit:
        experts = self.model.sizes.experts
        whole = Unit(self.model.parameters, self.model.trained_parameters)
        return self._without_others_experts(whole, experts.layers if experts else 0)

    def _without_others_experts(self, unit: Unit, layers: int) -> Unit:
        experts = self.model.sizes.experts
        if not experts:
            return unit
        share = layers * (1 - 1 / self.expert_parallel)
        return Unit(
            unit.parameters - int(share * experts.weights.parameters),
            unit.trained - int(share * experts.weights.trained),
        )

    @property
    def _exchanged(self) -> int:
        """A token's copies on their way to other ranks' experts and back, where the load is even."""
        sizes = self.model.sizes
        return (
            4 * sizes.experts.choices * sizes.hidden * self.width if sizes.experts and self.expert_parallel > 1 else 0
        )

    @property
    def _shards(self) -> int:
        return self.fsdp.shards(self.world_size)

    @property
    def _is_wrapped(self) -> bool:
        """On one rank, a model that is stored in the compute precision needs no FSDP."""
        return self.world_size > 1 or self.fsdp.offload_policy or (self.is_trained and self.width < FP32)

    @property
    def _keeps_gathered(self) -> bool:
        return self._is_wrapped and self.fsdp.keeps_gathered(self.world_size)
