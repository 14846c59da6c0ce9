"""A few made-up rows in the shape of each task of the paper's suite."""

import json

CHOICES = {"choices": {"text": ["rain", "sand"], "label": ["A", "B"]}, "answerKey": "A"}
HELLASWAG = {
    "activity_label": "Tea",
    "ctx_a": "Water boils.",
    "ctx_b": "she",
    "endings": ["pours", "flies", "sings", "melts"],
}
ROWS = {
    "wikitext/test": {"page": " = Union = \n The state of the union is strong . \n"},
    "lambada_openai/test": {"text": "The state of the union"},
    "piqa/validation": {"goal": "Open a jar", "sol1": "twist the lid", "sol2": "sing to it", "label": 0},
    "hellaswag/validation": HELLASWAG | {"label": "0"},
    "winogrande/validation": {
        "sentence": "The cup fell as _ shook.",
        "option1": "the table",
        "option2": "the sky",
        "answer": "1",
    },
    "arc_easy/test": {"question": "What falls from clouds?"} | CHOICES,
    "arc_challenge/test": {"question": "What wets the ground?"} | CHOICES,
    "openbookqa/test": {"question_stem": "Clouds give"} | CHOICES,
}


def write_tasks(folder):
    for name, row in ROWS.items():
        (folder / name).parent.mkdir(parents=True)
        # As Windows saves it.
        (folder / f"{name}.jsonl").write_text(f"{json.dumps(row)}\r\n\r\n" * 3, encoding="utf-8-sig")
    return folder
