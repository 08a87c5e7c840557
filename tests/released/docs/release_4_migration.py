from transformers import Seq2SeqTrainingArguments

from hf_calib import CalibTrainer

args = Seq2SeqTrainingArguments("out", label_smoothing_factor=0.1, num_train_epochs=1)
trainer = CalibTrainer(model=model, args=args, train_dataset=train, eval_dataset=valid, processing_class=tokenizer)
trainer.train()
print(trainer.evaluate()["eval_perplexity"])  # in place of exp(eval_loss)
