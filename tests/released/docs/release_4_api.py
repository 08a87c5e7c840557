import torch
from hf_calib import CalibrationMeter, linear_smoothed_cross_entropy, smoothed_cross_entropy

hidden, head = torch.randn(4, 7, 32), torch.nn.Linear(32, 1000)
labels = torch.randint(1000, (4, 7))

plain = smoothed_cross_entropy(head(hidden), labels, smoothing=0.1)
fused = linear_smoothed_cross_entropy(hidden, head.weight, labels, smoothing=0.1, bias=head.bias)
assert torch.allclose(plain, fused)

meter = CalibrationMeter()
meter.update(head(hidden), labels)
print(meter.compute())

import evaluate
from hf_calib.metrics.calibration_module import Calibration

metrics = evaluate.combine([Calibration("ece"), Calibration("nll")])
print(metrics.compute(predictions=[[0.8, 0.2], [0.3, 0.7]], references=[0, 1]))
