"""The trainer."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import Seq2SeqTrainer

from hf_calib.errors import InputError
from hf_calib.trainer.arguments import completed
from hf_calib.trainer.mixin import CalibMixin


class CalibTrainer(CalibMixin, Seq2SeqTrainer):
    """`CalibMixin` on `Seq2SeqTrainer`. It takes the place of that or of `Trainer`, for any kind of model.

    It takes the arguments of both stock trainers, and those of `CalibMixin`.

    Example:
        args = CalibArguments("out", smoothing_schedule="auto")
        trainer = CalibTrainer(model, args, train_dataset=train, eval_dataset=valid, processing_class=tokenizer)
        trainer.train()
        trainer.save_report()
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        args: Any = None,
        data_collator: Callable[[list[Any]], Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        model_init: Callable[..., nn.Module] | None = None,
        compute_loss_func: Callable[..., Tensor] | None = None,
        compute_metrics: Callable[..., dict] | None = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        preprocess_logits_for_metrics: Callable[[Any, Tensor], Any] | None = None,
        *,
        optimizer_cls_and_kwargs: tuple[type, dict[str, Any]] | None = None,
        prior: Tensor | None = None,
        teacher: nn.Module | None = None,
        teacher_processing_class: Any = None,
    ) -> None:
        if optimizer_cls_and_kwargs is not None and optimizers[0] is not None:
            raise InputError("Both optimizers and optimizer_cls_and_kwargs are set. Keep one of them.")
        super().__init__(
            model=model,
            args=completed(args),
            data_collator=data_collator,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            model_init=model_init,
            compute_loss_func=compute_loss_func,
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            optimizers=optimizers,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
            prior=prior,
            teacher=teacher,
            teacher_processing_class=teacher_processing_class,
        )
        # `Seq2SeqTrainer` has no such argument, though `Trainer` does.
        self.optimizer_cls_and_kwargs = optimizer_cls_and_kwargs
