"""Every use of the stock trainer's private members. `tests/trainer/test_upstream.py` fails when one of them moves."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import datasets
from accelerate.utils import is_compiled_module
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset
from transformers import Trainer

from hf_calib.data.collator import COLLATOR_COLUMNS, CalibCollator
from hf_calib.data.loading import start_worker
from hf_calib.data.models import as_the_model_needs, base_model, forward_arguments, is_sharded, without_wrappers
from hf_calib.data.source import Source
from hf_calib.errors import InputError
from hf_calib.io.checkpoints import PREFIX
from hf_calib.modeling import sharding
from hf_calib.modeling.gpu_kernels import without_cudnn_attention
from hf_calib.modeling.trials import overridden, shadowed
from hf_calib.run import ranks

# Whichever trainer the mixin is put on supplies these members.
_StockTrainer = Trainer if TYPE_CHECKING else object


def stock_source(loader: DataLoader) -> Source | None:
    """The rows and collator behind a loader that the stock trainer built. None for one that a subclass built."""
    return vars(loader).get("calib_source")


def source_of(loader: DataLoader) -> Source:
    return stock_source(loader) or getattr(loader.dataset, "source", None) or Source(loader.dataset, loader.collate_fn)


class Upstream(_StockTrainer):  # type: ignore[misc, valid-type]
    """Gives the private hooks and members that `CalibMixin` needs names of its own. It keeps no state."""

    model: Any
    model_wrapped: Any

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> DataLoader:
        if (
            isinstance(dataset, datasets.Dataset)
            and dataset.format["type"] == "custom"
            and self.args.remove_unused_columns
        ):
            # The transform reads columns that the model does not. So wrapped, they are dropped after it has run.
            dataset = Subset(dataset, range(len(dataset)))
        loader = super()._get_dataloader(dataset, *args, **kwargs)
        # Accelerate may have wrapped or sharded a stream.
        rows = dataset if isinstance(dataset, IterableDataset) else loader.dataset
        loader.calib_source = Source(rows, loader.collate_fn)
        inner = getattr(loader, "base_dataloader", loader)
        inner.worker_init_fn = partial(start_worker, then=inner.worker_init_fn)
        return loader

    def _source(self, dataset: Any, collator: Any = None) -> Source:
        """The rows as the stock trainer would hand them to the collator, or to another one."""
        with overridden(self, data_collator=collator or self.data_collator):
            return source_of(self._get_dataloader(dataset, "Training", self.args.train_batch_size))

    def _set_signature_columns_if_needed(self) -> None:
        # The stock list misses the collator's masks, and everything for a compiled model or a `**kwargs` subclass.
        super()._set_signature_columns_if_needed()
        columns = {*self._signature_columns, *forward_arguments(self.model), "shift_labels", *self.label_names}
        if isinstance(self.data_collator, CalibCollator):
            columns |= set(COLLATOR_COLUMNS)
        self._signature_columns: list[str] = sorted(columns)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._write_checkpoint(trial, partial(self._write_stock_checkpoint, model, trial))

    def _write_checkpoint(self, trial: Any, write_as_stock: Callable[[Path], Path]) -> None:
        raise NotImplementedError

    def _write_stock_checkpoint(self, model: Any, trial: Any, staging: Path) -> Path:
        with overridden(self.args, output_dir=str(staging), save_total_limit=None, push_to_hub=False):
            super()._save_checkpoint(model, trial)
            return self._run_folder(trial) / f"{PREFIX}{self.state.global_step}"

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        # At a limit of 1 it would delete every folder named like a checkpoint, whoever wrote it.
        with overridden(self.args, save_total_limit=None):
            return super()._finalize_training(*args, **kwargs)

    def _run_folder(self, trial: Any) -> Path:
        return Path(self._get_output_dir(trial))

    def _save_stock_model(self, folder: Path) -> None:
        if self._is_sharded_by_hand:
            from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

            options = StateDictOptions(full_state_dict=True, cpu_offload=True)
            self._save(str(folder), get_model_state_dict(self.model, options=options))
        else:
            with self._saving_on_each_machine():
                super().save_model(str(folder), _internal_call=True)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        with self._as_stock_weights(Path(output_dir or self.args.output_dir), state_dict) as weights:
            super()._save(output_dir, weights)

    def _as_stock_weights(self, folder: Path, gathered: Any) -> AbstractContextManager[Any]:
        raise NotImplementedError

    def _before_sharding(self) -> None:
        raise NotImplementedError

    def _saving_on_each_machine(self) -> AbstractContextManager[None]:
        """Despite `save_on_each_node`, `save_pretrained` would write weights on the first machine alone."""
        if not self.args.save_on_each_node or is_sharded(self.model):
            return nullcontext()
        return shadowed(base_model(self.model), should_save_on_this_rank=lambda is_main_process: is_main_process)

    @property
    def _is_sharded_by_hand(self) -> bool:
        is_managed = self.is_fsdp_enabled or self.accelerator.state.deepspeed_plugin is not None
        return is_sharded(self.model) and not (is_managed or self.is_distributed_loading_by_transformers)

    def _accept_sharding_by_hand(self) -> None:
        """Keep Accelerate from wrapping a model in DDP when `fully_shard` has been applied to it already."""
        if self._is_sharded_by_hand:
            if self.args.save_strategy != "no" and not self.args.save_only_model:
                raise InputError(
                    "The optimiser of a model that was sharded by hand cannot be checkpointed. "
                    "Set save_only_model=True or save_strategy='no', or let an FSDP2 configuration shard it."
                )
            self.model._is_accelerate_prepared = True

    def _allow_wrapping(self) -> None:
        """Evaluating marks a model as prepared. Accelerate would then leave it out of DDP, or not compile it."""
        lacks_ddp = self.args.world_size > 1 and not ranks.shares_gradients(self.model_wrapped)
        lacks_compiling = (
            self.args.torch_compile and self.model_wrapped is self.model and not is_compiled_module(self.model)
        )
        if (lacks_ddp or lacks_compiling) and not is_sharded(self.model):
            self.model._is_accelerate_prepared = False
            self.model_wrapped = self.model

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        load_as_stock = partial(super()._load_from_checkpoint, resume_from_checkpoint, model)
        self._load_weights(Path(resume_from_checkpoint), load_as_stock)

    def _load_checkpoint(self, checkpoint: Path) -> None:
        self._load_from_checkpoint(str(checkpoint))

    def _load_best_model(self) -> None:
        self._load_weights(Path(self.state.best_model_checkpoint), super()._load_best_model)

    def _load_weights(self, checkpoint: Path, load_as_stock: Callable[[], None]) -> None:
        raise NotImplementedError

    def _prepare_for_training(self, max_steps: int, train_dataloader: DataLoader, *args: Any, **kwargs: Any) -> Any:
        with (
            self._around_wrapping(max_steps, train_dataloader),
            self._fit_for_fsdp(),
            sharding.keeping_optimised_weights(self.accelerator, self.model),
        ):
            return super()._prepare_for_training(max_steps, train_dataloader, *args, **kwargs)

    def _around_wrapping(self, max_steps: int, loader: DataLoader) -> AbstractContextManager[None]:
        """Entered before the model is wrapped and the optimiser made, and left after both."""
        raise NotImplementedError

    def _clip_grad_norm(self, model: Any) -> Any:
        return None if self._clips_by_itself else super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        return self._finish_gradients(model, partial(super()._get_grad_norm, model, grad_norm))

    @property
    def _clips_by_itself(self) -> bool:
        raise NotImplementedError

    def _finish_gradients(self, model: Any, stock_norm: Callable[[], Any]) -> Any:
        """Called once for each update, before the optimiser's step. Returns the gradients' norm."""
        raise NotImplementedError

    def _fit_for_fsdp(self) -> AbstractContextManager[None]:
        plugin = getattr(self.accelerator.state, "fsdp_plugin", None)
        return sharding.each_weight_in_one_unit(
            self.model, plugin, getattr(self.model, "_no_split_modules", None) or ()
        )

    @contextmanager
    def _ready_for_inference(self) -> Iterator[None]:
        """The model on its device and under autocast, and still free to be sharded for training later.

        Before training, the stock loop would start DeepSpeed for inference, which fails, or rules training out.
        """
        accelerator = self.accelerator
        if self.is_deepspeed_enabled and self.deepspeed is None:
            with (
                without_cudnn_attention(),
                overridden(self, is_deepspeed_enabled=False),
                overridden(accelerator, _models=[self.model]),
                sharding.without_engine(self.model, self.args.device),
            ):
                yield
            return
        if not accelerator._models:
            start = time.time()
            if self.is_fsdp_enabled:
                self._before_sharding()
                with self._fit_for_fsdp():
                    self.model = self.model_wrapped = accelerator.prepare(self.model)
            else:
                accelerator.prepare_model(self.model, evaluation_mode=True)
            self.model_preparation_time = round(time.time() - start, 4)  # The stock loop reports it.
        with without_cudnn_attention():
            yield

    def _prepare_inputs(self, inputs: Any) -> Any:
        return as_the_model_needs(without_wrappers(self.model), super()._prepare_inputs(inputs), self._pads_left)

    @property
    def _pads_left(self) -> bool:
        return getattr(self.processing_class, "padding_side", None) == "left"

    def _on_device(self, batch: Any) -> dict[str, Any]:
        return dict(self._prepare_inputs(batch))

    @property
    def _first_step(self) -> int:
        return self._initial_global_step

    @property
    def _rows_per_batch(self) -> int:
        return self._train_batch_size

    @property
    def _generation_options(self) -> dict[str, Any]:
        return getattr(self, "_gen_kwargs", {})


def has_injected_adapter(model: Any) -> bool:
    """From Transformers' own `add_adapter`, which leaves the model's class as it was."""
    return bool(vars(model).get("_hf_peft_config_loaded"))


def version_of(tensor: Tensor) -> object:
    """It changes whenever the tensor is changed in place. Where PyTorch keeps no count, it is never the same."""
    return object() if tensor.is_inference() else tensor._version


def skips_on_request(optimizer: Any) -> bool:
    """Whether it leaves the weights alone while its `found_inf`, a tensor on the device, is 1."""
    is_fused = all(group.get("fused") for group in optimizer.param_groups)
    return is_fused and getattr(optimizer, "_step_supports_amp_scaling", False)


def use_one_gpu(args: Any) -> None:
    """In place of `DataParallel`."""
    args._n_gpu = 1
