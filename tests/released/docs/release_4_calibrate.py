import numpy as np
from hf_calib import Calibrator

generator = np.random.default_rng(0)
logits = generator.normal(size=(2000, 3)) * 4
labels = (logits / 2 + generator.gumbel(size=logits.shape)).argmax(1)  # The logits are twice too sure.

calibrator = Calibrator(max_error=0.1).fit(logits=logits[:1000], labels=labels[:1000])
print(calibrator.predict_proba(logits=logits[1000:]), calibrator.accepts(logits=logits[1000:]).mean())
calibrator.save("calibrator.json")
