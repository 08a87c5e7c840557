from hf_calib import CalibArguments, CalibTrainer

args = CalibArguments("out", label_smoothing_factor=0.1, smoothing_prior="unigram")
trainer = CalibTrainer(model=model, args=args, train_dataset=train, eval_dataset=valid, processing_class=tokenizer)
trainer.train()
trainer.evaluate()  # eval_nll, eval_perplexity, eval_accuracy, eval_ece, eval_brier, ...
trainer.push_to_hub()
