def vowels(completion: str) -> float:
    return sum(letter in "aeiou" for letter in completion) / max(len(completion), 1)
