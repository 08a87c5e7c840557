import evaluate
from hf_calib.metrics.calibration_module import Calibration

metrics = evaluate.combine([Calibration("ece"), Calibration("nll")])
print(metrics.compute(predictions=[[0.8, 0.2], [0.3, 0.7]], references=[0, 1]))
