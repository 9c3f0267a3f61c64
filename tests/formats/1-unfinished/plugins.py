import os
import signal


def vowels(completions, trainer_state):
    if os.environ.get("INTERRUPT_AT") == str(trainer_state.global_step):
        signal.raise_signal(signal.SIGINT)
    return [sum(letter in "aeiou" for letter in str(text)) / len(str(text)) for text in completions]


class Echo:
    def reset(self, seed):
        return f"Task {seed % 100}."

    def step(self, action):
        return "Go on.", {"length": len(action) / 100}, False
