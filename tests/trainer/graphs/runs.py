"""Short trainings, with and without graphs."""

import torch
from transformers import default_data_collator

from tests import tiny

IMAGE_FAMILIES = ("vit", "dinov2", "swin", "convnext", "resnet")
USUAL = {
    "max_steps": 8,
    "optim": "sgd",
    "learning_rate": 0.05,
    "per_device_train_batch_size": 3,
    "label_smoothing_factor": 0.1,
    "logging_steps": 2,
    "fast_cpu_kernels": False,
    "use_cpu": not torch.cuda.is_available(),
}


def model_and_rows(family):
    """`family` may end in a kind of head, as `bert/SequenceClassification` does."""
    if family in IMAGE_FAMILIES:
        size = {"resnet": 32, "swin": 16}.get(family, 8)
        return tiny.classifier(family, size=size), tiny.images(8, size)
    family, _, head = family.partition("/")
    rows = tiny.rows(family, 11)
    if not head:
        return tiny.model(family), rows
    if head == "TokenClassification":
        return tiny.model(family, head, num_labels=3, classifier_dropout=0.0), [
            row | {"labels": [token % 3 for token in row["input_ids"]]} for row in rows
        ]
    if head == "SeveralLabels":
        model = tiny.model(family, "SequenceClassification", num_labels=3, problem_type="multi_label_classification")
        return model, [row | {"labels": [float(token % 2) for token in row["input_ids"][:3]]} for row in rows]
    return tiny.model(family, head, num_labels=3), [row | {"labels": row["input_ids"][0] % 3} for row in rows]


def trainer_for(folder, family, prepare=None, **settings):
    """`prepare` may change the model, or return another."""
    model, rows = model_and_rows(family)
    model = (prepare and prepare(model)) or model
    if family in IMAGE_FAMILIES:
        settings = {"processing_class": tiny.image_processor(), "data_collator": default_data_collator} | settings
    rows = settings.pop("rows", rows)
    return tiny.trainer(folder, model, rows, rows, **USUAL | settings)


def outcome(trainer, resume=None):
    """The weights after training, and every logged figure."""
    torch.manual_seed(0)
    trainer.train(resume)
    logs = [
        {name: value for name, value in log.items() if "time" not in name and "second" not in name}
        for log in trainer.state.log_history
    ]
    return {"weights": {name: values.cpu() for name, values in trainer.model.state_dict().items()}, "logs": logs}


def assert_same(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found["weights"], expected["weights"], rtol=10 * tolerance, atol=tolerance)
    torch.testing.assert_close(found["logs"], expected["logs"], rtol=20 * tolerance, atol=tolerance)
