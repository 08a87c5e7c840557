"""A task of one's own, with its recipe: give a review one to three stars."""

from dataclasses import dataclass

from hf_calib import steps
from hf_calib.flags import RecipeOptions, entry_point, parse


@dataclass(frozen=True)
class Stars(steps.Task):
    name = "stars"

    @classmethod
    def load_dataset(cls, options):
        return steps.Data(steps.read_tables(options, text="review", label="stars"))

    @classmethod
    def load_model(cls, options, args, data):
        names = {0: "*", 1: "**", 2: "***"}
        model, tokenizer = steps.load_pretrained(options.model_name, "text", has_new_head=True, id2label=names)
        return steps.LoadedModel(cls(input_columns=["review"]), model, tokenizer)

    def references(self, loaded, cells, inputs):
        return [cell.count("*") - 1 if cell else None for cell in cells]


@entry_point()
def main(argv):
    options, args = parse(RecipeOptions, argv, lambda options: {"output_dir": "runs/stars"})
    with steps.Recipe(options, args) as recipe:
        data = recipe.arrange(Stars.load_dataset(options))
        loaded = Stars.load_model(options, args, data)
        encoded = loaded.task.encode(loaded, data, options, args)
        trainer = steps.CalibTrainer(loaded.model, args, None, encoded.train, encoded.validation, loaded.processor)
        recipe.train(trainer, loaded.task, encoded)
        recipe.save_report()


if __name__ == "__main__":
    main(None)
