"""A reward with TRL's signature. `term` is a column of the record."""


def names_the_term(completions, term, log_extra, **kwargs):
    answers = [completion[0]["content"].lower() for completion in completions]
    log_extra("words", [len(answer.split()) for answer in answers])
    return [float(word.lower() in answer) for answer, word in zip(answers, term, strict=True)]
