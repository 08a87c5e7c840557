"""Using a calibrated model: `Predictor`, `check`, `Calibrator` and `apply_calibration`."""
