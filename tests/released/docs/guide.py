from hf_calib import CalibArguments, CalibTrainer, apply_calibration

args = CalibArguments("out")
trainer = CalibTrainer(model, args, train_dataset=train, eval_dataset=valid, processing_class=tokenizer)
trainer.train()
trainer.fit_temperature()
trainer.save_model()
calibrated = apply_calibration(type(model).from_pretrained("out"))
