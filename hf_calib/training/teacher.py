"""Scripts from the first release import this name from here."""

from hf_calib.objectives.teacher import Teacher, class_order

__all__ = ["Teacher", "class_order"]
