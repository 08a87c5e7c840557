from hf_calib import CalibArguments, CalibTrainer, apply_calibration

args = CalibArguments("out", label_smoothing_factor=0.1, smoothing_prior="unigram")
trainer = CalibTrainer(model, args, train_dataset=train, eval_dataset=valid, processing_class=tokenizer)
trainer.train()
print(trainer.evaluate()["eval_perplexity"], trainer.calibrate())
trainer.save_report()
calibrated = apply_calibration(type(model).from_pretrained("out"))
