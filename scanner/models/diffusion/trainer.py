"""The training loop of all denoisers.

The step number determines a step's rows and noise, so resumed training is bit-identical.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from scanner.models.batch_size import AdaptiveBatchSize
from scanner.models.cuda import has_native_bfloat16
from scanner.models.diffusion.base import Denoiser, DenoiserBatch

WARMUP_FRACTION = 0.1  # of all steps
WEIGHT_DECAY = 0.01
MAX_GRADIENT_NORM = 1.0
# The first components of a stored checkpoint's keys.
WEIGHTS_PREFIX, OPTIMIZER_PREFIX = "weights", "optimiser"


class Trainer:
    """Trains with AdamW, a linear warmup and a cosine decay.

    A batch that does not fit in GPU memory is split into micro-batches, with the same gradient.

    Args:
        denoiser: The model, already on its device.
        load_batch: Returns the rows at the given indices, on that device.
        row_count: The number of training rows.
        epochs: The number of passes over the rows.

    Attributes:
        global_step: The number of completed steps.
        steps_per_epoch: The number of steps in one pass.
        total_steps: The number of steps in all epochs.
    """

    def __init__(
        self,
        denoiser: Denoiser,
        load_batch: Callable[[Tensor], DenoiserBatch],
        row_count: int,
        epochs: int,
    ) -> None:
        self._micro_batch_size = AdaptiveBatchSize(denoiser.training_batch_size)
        self._denoiser, self._load_batch, self._row_count = denoiser, load_batch, row_count
        self.steps_per_epoch = math.ceil(row_count / denoiser.training_batch_size)
        self.total_steps, self.global_step = epochs * self.steps_per_epoch, 0
        self._weights = list(denoiser.trainable_modules.parameters())
        weight_groups, self._base_rates = zip(*denoiser.list_parameter_groups(), strict=True)
        self._optimizer = torch.optim.AdamW(
            [{"params": group} for group in weight_groups], weight_decay=WEIGHT_DECAY, fused=True
        )

    @torch.enable_grad()
    def run_step(self) -> float:
        """Train on the next batch, and return its loss."""
        epoch, batch_index = divmod(self.global_step, self.steps_per_epoch)
        order = torch.randperm(self._row_count, generator=torch.Generator().manual_seed(epoch))
        batch = self._load_batch(order.tensor_split(self.steps_per_epoch)[batch_index])
        loss = self._micro_batch_size.run_with_oom_retry(partial(self._compute_gradients, batch))
        torch.nn.utils.clip_grad_norm_(self._weights, MAX_GRADIENT_NORM)
        self.global_step += 1
        progress = self.global_step / (self.total_steps + 1)
        factor = min(progress / WARMUP_FRACTION, 1) * (1 + math.cos(math.pi * progress)) / 2
        for group, base_rate in zip(self._optimizer.param_groups, self._base_rates, strict=True):
            group["lr"] = factor * base_rate
        self._optimizer.step()
        return loss

    def _compute_gradients(self, batch: DenoiserBatch, micro_batch_size: int) -> float:
        """Set the weights' gradients to those of `batch`'s mean loss, and return that loss."""
        self._optimizer.zero_grad()  # an attempt that ran out of memory may have set some
        device, row_count, total_loss = batch.inputs.device, len(batch.inputs), 0.0
        for start in range(0, row_count, micro_batch_size):
            stop = min(start + micro_batch_size, row_count)
            generator = torch.Generator().manual_seed(self.global_step)
            with torch.autocast(device.type, torch.bfloat16, enabled=has_native_bfloat16(device)):
                loss = self._denoiser.compute_loss(batch, generator, slice(start, stop))
            (loss := loss * ((stop - start) / row_count)).backward()
            total_loss += loss.item()
        return total_loss

    def create_checkpoint(self) -> dict[str, Tensor]:
        """Return the weights and the optimizer state. The next step modifies these tensors."""
        tensors = self._denoiser.trainable_modules.state_dict(prefix=f"{WEIGHTS_PREFIX}.")
        for index, state in self._optimizer.state_dict()["state"].items():
            tensors |= {f"{OPTIMIZER_PREFIX}.{index}.{name}": x for name, x in state.items()}
        return {key: tensor.contiguous() for key, tensor in tensors.items()}

    def load_checkpoint(self, checkpoint: dict[str, Tensor], global_step: int) -> None:
        """Restore the state that `create_checkpoint` returned after `global_step` steps."""
        weights, optimizer_state = {}, self._optimizer.state_dict()
        optimizer_state["state"] = {}
        for key, tensor in checkpoint.items():
            prefix, _, name = key.partition(".")
            if prefix == WEIGHTS_PREFIX:
                weights[name] = tensor
            else:
                index, _, name = name.partition(".")
                optimizer_state["state"].setdefault(int(index), {})[name] = tensor
        self._denoiser.trainable_modules.load_state_dict(weights)
        self._optimizer.load_state_dict(optimizer_state)
        self.global_step = global_step
