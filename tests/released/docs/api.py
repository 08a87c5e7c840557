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
