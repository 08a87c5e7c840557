from hf_calib import CalibArguments, CalibTrainer

args = CalibArguments("out", label_smoothing_factor=0.1, smoothing_prior="unigram")
trainer = CalibTrainer(model=model, args=args, train_dataset=train, eval_dataset=valid, processing_class=tokenizer)
trainer.train()  # reports a true NLL and perplexity
trainer.calibrate(fold=True)  # repairs the probabilities, in the weights
trainer.push_to_hub()
