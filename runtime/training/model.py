"""One rank's share of a family's backbone, as a megatron-core model."""

from functools import partial
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from runtime.families.backbone import Backbone, Rotary
from runtime.families.base import Family
from runtime.training.attention import TreeLayout
from runtime.training.cpu import passing_for_cuda
from runtime.training.head import cell_logprobs
from runtime.training.layers import stack_spec
from runtime.training.packing import Pack


def _config(shape: Backbone, device: torch.device, dtype: torch.dtype) -> TransformerConfig:
    tensor = parallel_state.get_tensor_model_parallel_world_size()
    return TransformerConfig(
        num_layers=2 * shape.layers,
        hidden_size=shape.hidden,
        ffn_hidden_size=shape.ffn,
        num_attention_heads=shape.heads,
        num_query_groups=shape.kv_heads,
        kv_channels=shape.head_dim,
        qk_layernorm=shape.qk_norm,
        normalization="RMSNorm",
        layernorm_epsilon=shape.eps,
        gated_linear_unit=True,
        activation_func=F.silu,
        bias_activation_fusion=device.type == "cuda",
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        pipeline_dtype=torch.float32,
        perform_initialization=False,
        use_cpu_initialization=device.type != "cuda",
        calculate_per_token_loss=True,
        tensor_model_parallel_size=tensor,
        sequence_parallel=tensor > 1,
        pipeline_model_parallel_size=parallel_state.get_pipeline_model_parallel_world_size(),
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # Unused, but the default forbids the line above.
    )


class PolicyModel(HybridModel):  # type: ignore[misc]
    """Megatron's vocabulary is the actions'. It counts attention and MLP as a layer each.

    A row of tokens is cut into a run for each context rank, and that into one for each tensor rank.
    """

    def __init__(
        self, family: Family, device: torch.device, dtype: torch.dtype, *, recompute: bool = False
    ) -> None:
        shape, roles = family.backbone, {weight.role for weight in family.weights}
        config = _config(shape, device, dtype)
        stages, tensor = config.pipeline_model_parallel_size, config.tensor_model_parallel_size
        self._actions = family.cells * family.choices
        with passing_for_cuda(device):
            super().__init__(
                config,
                stack_spec(shape, device),
                vocab_size=self._actions + -self._actions % tensor,
                max_sequence_length=shape.context,
                hybrid_layer_pattern="|".join(["*-" * (shape.layers // stages)] * stages),
                pre_process=parallel_state.is_pipeline_first_stage(),
                post_process=parallel_state.is_pipeline_last_stage(),
                share_embeddings_and_output_weights="head" not in roles,
                position_embedding_type="none",
                scatter_embedding_sequence_parallel=False,
            )
        self.prompt_embedding = None
        if "prompt_embedding" in roles and self.pre_process:
            self.prompt_embedding = tensor_parallel.VocabParallelEmbedding(
                shape.vocabulary + -shape.vocabulary % tensor,
                shape.hidden,
                init_method=config.init_method,
                config=config,
            )
        for layer in self.decoder.layers if recompute else ():
            layer.forward = partial(
                checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False
            )
        self.to(device)
        self._device, self._rotary = device, Rotary(shape, device)
        self._cell_offsets = torch.arange(family.cells, device=device) * family.choices
        self._row_group = parallel_state.get_tensor_and_context_parallel_group()

    @property
    def head_weight(self) -> Tensor:
        tied = self.share_embeddings_and_output_weights
        head: Tensor = (
            self.shared_embedding_or_output_weight() if tied else self.output_layer.weight
        )
        return head

    def forward(self, pack: Pack[Any], temperature: float) -> Tensor:
        """The last stage returns each step's log-probability: the fp32 sum of its trained cells."""
        tokens = len(pack.positions)
        # Matrix products are fastest on whole blocks, and one token would be compiled apart.
        padding = -tokens % ((64 if self._device.type == "cuda" else 1) * self._row_group.size())
        ends = np.append(pack.ends, np.full(padding, tokens + padding))
        rotary = self._rotary(self._upload(np.pad(pack.positions, (0, padding))))
        layout = TreeLayout(ends, *rotary)
        hidden: Tensor = self.decoder(
            self._embed(pack, padding) if self.pre_process else None, layout
        )
        return self._score(hidden[:, 0], pack, temperature) if self.post_process else hidden

    def _embed(self, pack: Pack[Any], padding: int) -> Tensor:
        table = self.embedding.word_embeddings
        prompts = (self.prompt_embedding or table)(self._upload(pack.prompt_inputs))
        actions = table(self._upload(pack.action_inputs) + self._cell_offsets).sum(dim=1)
        order = np.argsort(~pack.is_prompt, kind="stable").argsort()
        row = torch.cat([prompts, actions]).index_select(0, self._upload(order))
        own = F.pad(row, (0, 0, 0, padding)).chunk(self.cp_group.size())[self.cp_group.rank()]
        inputs: Tensor = tensor_parallel.scatter_to_sequence_parallel_region(own[:, None])
        return inputs.float()

    def _score(self, hidden: Tensor, pack: Pack[Any], temperature: float) -> Tensor:
        """Each rank scores the steps that its own tokens predict, with the whole, unpadded head."""
        head = self.head_weight
        if self.tp_group.size() > 1:
            head = tensor_parallel.gather_from_sequence_parallel_region(head)[: self._actions]
        owners, places = np.divmod(pack.predictors, len(hidden))
        own = np.flatnonzero(owners == self._row_group.rank())
        hidden = hidden.index_select(0, self._upload(places[own]))
        cells = cell_logprobs(hidden, head, self._upload(pack.targets[own]), temperature)
        scores = cells.where(self._upload(pack.mask[own]).bool(), 0).sum(dim=1)
        steps = scores.new_zeros(len(owners)).index_copy(0, self._upload(own), scores)
        logprobs: Tensor = tensor_parallel.reduce_from_tensor_model_parallel_region(
            steps, self._row_group
        )
        return logprobs

    def _upload(self, array: np.ndarray[Any, Any]) -> Tensor:
        return torch.from_numpy(array.astype(np.int64)).to(self._device, non_blocking=True)
